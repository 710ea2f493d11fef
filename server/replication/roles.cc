// The agent of a Replica: how a copy comes to each role, and what it does unless it is the primary.
#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/log/log.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "server/replication/replica.h"

namespace embedshard::server {
namespace {

using std::chrono::milliseconds;
using Roles = v1::ReplicaInfo;

constexpr milliseconds kIdleTick(100);
constexpr milliseconds kBusyTick(1);
constexpr milliseconds kBetweenQuestions(200);  // To the arbiter.
constexpr milliseconds kForClientsToAsk(1500);
// A copy that has differed may lack memory, and would then fail each fill.
constexpr milliseconds kFirstRest(250);
constexpr milliseconds kLongestRest(30'000);

}  // namespace

void Replica::Run(const std::stop_token& stop) {
  MutexLock lock(mutex_);
  while (!stop.stop_requested() && failure_.ok() && !left_) {
    news_ = false;
    lock.unlock();
    Step();
    lock.lock();
    changed_.notify_all();
    changed_.wait_for(lock, stop, handover_ == Handover::kNone ? kIdleTick : kBusyTick,
                      [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return news_; });
  }
}

Replica::View Replica::Look() const {
  const MutexLock lock(mutex_);
  v1::Copy own;
  own.set_replica(options_.index);
  own.set_incarnation(incarnation_);
  return {record_,
          learned_,
          own,
          role_,
          saved_,
          stopping_,
          switchover_ != 0 && switchover_ == record_.term()};
}

bool Replica::Become(const View& view, Role role, uint64_t incarnation) {
  const MutexLock lock(mutex_);
  if (incarnation_ != view.own.incarnation()) return false;
  role_ = role;
  incarnation_ = incarnation;
  news_ = true;
  return true;
}

void Replica::SetProblem(const std::string& problem) {
  const MutexLock lock(mutex_);
  if (std::exchange(problem_, problem) != problem && !problem.empty())
    Log(Level::kWarning, problem);
}

void Replica::Fail(const absl::Status& failure) {
  MutexLock lock(mutex_);
  failure_ = failure;
  left_ = true;
  lock.unlock();
  options_.on_failure(failure);
}

bool Replica::Consult(const std::optional<Record>& swap) {
  const bool failed = !arbiter_failure_.ok();
  if ((failed || !swap) && Clock::now() - consulted_ < kBetweenQuestions) return false;
  const absl::StatusOr<Record> record = swap ? arbiter_->Swap(*swap) : arbiter_->Read();
  consulted_ = Clock::now();
  arbiter_failure_ = record.status();
  if (!record.ok()) {
    ++arbiter_errors_;
    SetProblem(absl::StrCat("the arbiter fails: ", record.status().message()));
    return false;
  }
  if (failed) SetProblem("");
  Learn(*record);
  if (swap) gossip_->Hurry();
  return true;
}

bool Replica::IsGone(const View& view, const v1::Copy& copy) const {
  if (copy.replica() == options_.index) return true;  // An earlier incarnation of this process.
  const Gossip::Sighting seen = gossip_->Of(copy.replica());
  const bool same = seen.info.copy().incarnation() == copy.incarnation();
  // It may be this copy that is cut off. Clients whose calls hang ask every copy, so one that none
  // has asked lets the other go first.
  const auto timeout = options_.failover_timeout;
  if (seen.silent_since && asked_.load() < *seen.silent_since + timeout / 2 &&
      Clock::now() < *seen.silent_since + 2 * timeout + kForClientsToAsk) {
    return false;
  }
  // One that has only just started may be out of reach for a moment.
  if (seen.down()) return same || Clock::now() - view.learned > timeout;
  return !same && seen.FreshSince(view.learned);
}

void Replica::Step() {
  // A swap that has failed may have been stored all the same.
  if (!arbiter_failure_.ok()) Consult(std::nullopt);
  const View view = Look();
  const uint64_t own = view.own.incarnation();
  const bool primary = view.record.primary().incarnation() == own;
  if (claim_) return Claim(view);
  if (led_ != 0 && primary && led_ == view.record.term()) return Lead(view);
  if (led_ != 0) {
    Tail tail = StepDown(view);
    if (!Names(view.record, own)) return GiveUp(view, absl::OkStatus());
    inbox_.Resume(std::move(tail));
    Become(view, Roles::BACKUP, own);
  } else if (const absl::Status failure = inbox_.failure();
             !failure.ok() && view.role != Roles::WAITING) {
    GiveUp(view, failure);
  } else if (primary) {
    TakeOver(view);
  } else if (Names(view.record, own)) {
    Watch(view);
  } else if (view.role == Roles::BACKUP) {
    GiveUp(view, absl::OkStatus());
  } else {
    Wait(view);
  }
}

void Replica::Watch(const View& view) {
  if (view.role == Roles::FILLING) {
    if (!Become(view, Roles::BACKUP, view.own.incarnation())) return;
    Log(Level::kInfo, absl::StrFormat("is a backup in term %d", view.record.term()));
    SetProblem("");
    gossip_->Hurry();
  }
  const v1::Copy& primary = view.record.primary();
  const Gossip::Sighting seen = gossip_->Of(primary.replica());
  if (IsGone(view, primary)) {
    Consult(LedBy(view.record, view.own));
  } else if (view.stopping && seen.FreshSince(std::max(*view.stopping, view.learned)) &&
             seen.info.role() == Roles::PRIMARY) {
    // Only a primary that serves has shown that it could apply all of the log.
    Consult(Without(view.record, view.own.incarnation()));
  }
}

void Replica::Wait(const View& view) {
  if (view.stopping) {
    // One that is being filled may have been listed, and even made the primary.
    MutexLock lock(mutex_);
    closed_ = true;
    lock.unlock();
    const bool known = view.role == Roles::WAITING || Consult(std::nullopt);
    lock.lock();
    closed_ = !Names(record_, incarnation_);
    left_ = known && closed_ && role_ == view.role;
    return;
  }
  const Record& record = view.record;
  if (record.version() > 0 && view.saved.incarnation != 0 && view.saved.record_version == 0 &&
      !Names(record, view.saved.incarnation)) {
    return Fail(absl::FailedPreconditionError(
        "its state was saved without replicas, but the arbiter has a record of earlier ones; stop "
        "all of the shard's copies, delete that record, and start them again"));
  }
  if (record.version() > 0 && !IsGone(view, record.primary())) return;
  Consult(std::nullopt);
  if (!arbiter_failure_.ok() || Look().record.version() != record.version()) return;
  const absl::StatusOr<uint64_t> incarnation = ChooseClaim(view);
  if (!incarnation.ok()) {
    const bool usual = Clock::now() - view.learned < options_.failover_timeout;  // As copies start.
    return SetProblem(usual ? "" : std::string(incarnation.status().message()));
  }
  if (!Become(view, Roles::CHANGING, *incarnation)) return;
  v1::Copy own = view.own;
  own.set_incarnation(*incarnation);
  claim_ = LedBy(record, own);
  claim_->clear_backups();
}

// The incarnation as which a copy that is not in the record may start the shard, or why it waits.
absl::StatusOr<uint64_t> Replica::ChooseClaim(const View& view) const {
  const auto waits_for = [](int replica, const char* why) {
    return absl::UnavailableError(absl::StrFormat("waits for copy %d, which %s", replica, why));
  };
  const uint64_t saved = view.saved.incarnation;
  if (view.record.version() == 0) {
    if (saved != 0 && view.saved.alone) return saved;
    if (options_.index != 0) return waits_for(0, "starts a new shard");
    for (int replica = 1; replica < std::ssize(options_.peers); ++replica) {
      const Gossip::Sighting seen = gossip_->Of(replica);
      const bool answers = seen.FreshSince(view.learned);
      if (answers ? seen.info.saved_alone() : !seen.down() || checkpointers_.HasServed()) {
        return waits_for(replica, "may have the shard's rows");
      }
    }
    return NewRandomName();
  }
  const bool resumes = Names(view.record, saved);
  // Its claim could equal a record that it has made before, and so seem to win.
  if (resumes && view.record.version() < view.saved.record_version) {
    return absl::UnavailableError("waits for the arbiter, whose record is older than its state");
  }
  for (const v1::Copy& copy : CopiesIn(view.record)) {
    if (copy.replica() == options_.index) continue;
    if (!IsGone(view, copy)) return waits_for(copy.replica(), "has the shard's rows");
    // Silence is no proof of loss.
    const Gossip::Sighting seen = gossip_->Of(copy.replica());
    if (!resumes &&
        (!seen.FreshSince(view.learned) || seen.info.saved_incarnation() == copy.incarnation())) {
      return waits_for(copy.replica(), "may have the shard's rows");
    }
  }
  return resumes ? saved : NewRandomName();
}

void Replica::Claim(const View& view) {
  if (view.record.version() < claim_->version()) {
    Consult(claim_);
    return;
  }
  const uint64_t own = view.own.incarnation();
  const bool won = view.record.primary().incarnation() == own &&
                   view.record.term() == claim_->term() && view.record.backups().empty();
  claim_.reset();
  if (!won) {
    Become(view, Roles::WAITING, NewRandomName());
    return;
  }
  inbox_.Finish().IgnoreError();
  change::BeginCopy empty;
  empty.runs = {NewRandomName()};
  empty.standings[kEveryNamespace].epoch = NewRandomName();
  absl::Status status = state_.Replay(std::move(empty)).status();
  log_.Open(led_ = view.record.term(), {}, {});
  if (status.ok()) status = checkpointers_.LoadState(own);
  if (!status.ok()) return Fail(status);
  const bool loaded = shard_.standing(kEveryNamespace).needs_restore.empty();
  const MutexLock lock(mutex_);
  if (loaded || saved_.incarnation != own) saved_ = {};
  news_ = true;
}

void Replica::TakeOver(const View& view) {
  if (!Become(view, Roles::CHANGING, view.own.incarnation())) return;
  absl::StatusOr<Tail> tail = inbox_.Finish();
  if (!tail.ok()) return GiveUp(view, tail.status());
  std::vector<ChangeLog::Target> backups;
  for (const v1::Copy& backup : view.record.backups()) {
    backups.push_back(TargetOf(backup));
    spares_[backup.replica()].version = view.record.version();
  }
  log_.Open(led_ = view.record.term(), *std::move(tail), std::move(backups));
  ++takeovers_;
}

Tail Replica::StepDown(const View& view) {
  Log(Level::kInfo, absl::StrFormat("is no longer the primary: copy %d leads term %d",
                                    view.record.primary().replica(), view.record.term()));
  Become(view, Roles::CHANGING, view.own.incarnation());
  Tail tail = log_.Close();
  led_ = 0;
  handover_ = Handover::kNone;
  spares_.clear();
  MutexLock lock(mutex_);
  while (calls_ > 0) changed_.wait(lock);
  lock.unlock();
  checkpointers_.StepDown();
  return tail;
}

void Replica::GiveUp(const View& view, const absl::Status& why) {
  if (!Become(view, Roles::WAITING, NewRandomName())) return;
  if (view.role > Roles::BACKUP) state_.Replay(change::TurnAwayParts{}).IgnoreError();
  if (why.ok()) return Log(Level::kInfo, "is not in step any more");
  ++divergences_;
  Log(Level::kError, "differs from its primary, and must be filled again", why);
  const MutexLock lock(mutex_);
  problem_ = absl::StrCat("could not follow its primary: ", why.message());
  const bool again = Clock::now() - rests_until_ < 2 * kLongestRest;
  rest_ = again ? std::clamp(2 * rest_, kFirstRest, kLongestRest) : kFirstRest;
  rests_until_ = Clock::now() + rest_;
}

}  // namespace embedshard::server
