// The agent of a Replica while the record names it as the primary.
#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/log/log.h"
#include "base/random_name.h"
#include "server/replication/replica.h"

namespace embedshard::server {
namespace {

using Roles = v1::ReplicaInfo;

constexpr std::chrono::seconds kBetweenComparisons(1);
constexpr std::chrono::seconds kAfterFailedFill(2);

v1::Copy CopyOf(int replica, uint64_t incarnation) {
  v1::Copy copy;
  copy.set_replica(replica);
  copy.set_incarnation(incarnation);
  return copy;
}

template <typename T>
bool HasEnded(const std::future<T>& task) {
  return task.valid() && task.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

ChangeLog::Target Replica::TargetOf(const v1::Copy& copy) {
  const int replica = copy.replica();
  const bool known = replica >= 0 && replica < std::ssize(options_.peers);
  return {.replica = replica,
          .incarnation = copy.incarnation(),
          .link = known ? options_.peers[replica] : nullptr,
          .down = [this, replica] { return gossip_->Of(replica).down(); }};
}

void Replica::Lead(const View& view) {
  if (DropFailed(view)) return;
  if (view.role == Roles::CHANGING && handover_ == Handover::kNone) return BeginServing(view);
  if (view.stopping || view.switchover || handover_ != Handover::kNone) return HandOver(view);
  if (!KeepsUnloadedState(view)) AddSpares(view);
  if (view.record.backups().empty() || Clock::now() - compared_ < kBetweenComparisons ||
      (comparing_.valid() && !HasEnded(comparing_))) {
    return;
  }
  compared_ = Clock::now();
  comparing_ = std::async(std::launch::async,
                          [this] { AsPrimary([this] { return comparer_.Next(); }).IgnoreError(); });
}

// A state that could not be loaded, as after a wrong --shard_count, stays of use only while the
// record names this copy. A backup could take its place.
bool Replica::KeepsUnloadedState(const View& view) {
  if (view.saved.incarnation == 0) return false;
  const bool keeps = !shard_.standing(kEveryNamespace).needs_restore.empty();
  SetProblem(keeps ? "fills no copy until it has been restored" : "");
  const MutexLock lock(mutex_);
  if (!keeps) saved_ = {};
  return keeps;
}

// Returns true if it has tried to change the record.
bool Replica::DropFailed(const View& view) {
  for (const auto& [replica, progress] : log_.followers()) {
    Spare& spare = spares_[replica];
    const bool listed = Names(view.record, progress.incarnation);
    if (listed) spare.version = view.record.version();
    const bool failed =
        !progress.failure.ok() || (listed ? IsGone(view, CopyOf(replica, progress.incarnation))
                                          : view.stopping || gossip_->Of(replica).down());
    // Replies wait for one that may yet be listed, until a later record shows that it is not.
    if (progress.required ? view.record.version() > spare.version : failed) {
      Log(Level::kWarning, absl::StrFormat("goes on without copy %d", replica), progress.failure);
      Drop(replica, progress.incarnation);
    } else if (failed) {
      Consult(Without(view.record, progress.incarnation));
      return true;
    }
  }
  return false;
}

void Replica::Drop(int replica, uint64_t incarnation) {
  log_.Remove(incarnation);
  Spare& spare = spares_[replica];
  const absl::Status filled = spare.fill.valid() ? spare.fill.get() : absl::OkStatus();
  spare = {.not_before = Clock::now()};
  if (filled.ok() || absl::IsAborted(filled) || absl::IsFailedPrecondition(filled)) return;
  Log(Level::kWarning, absl::StrFormat("could not fill copy %d", replica), filled);
  spare.not_before += kAfterFailedFill;
}

// Nothing is added to the log until no backup has more of it. So the listed copies' logs differ
// only in their lengths.
void Replica::BeginServing(const View& view) {
  for (const auto& [replica, progress] : log_.followers()) {
    if (!progress.reached) return;
    if (progress.held <= log_.last()) continue;
    Record next = LedBy(view.record, CopyOf(replica, progress.incarnation));
    *next.add_backups() = view.own;
    Consult(next);
    return;
  }
  // A save or a restore has lost its lease, and its client starts again.
  for (const auto& [space, standing] : shard_.standings()) {
    if (standing.loading) state_.Apply(change::EndRestore{space}).IgnoreError();
  }
  state_.Submit(change::SetPause{std::nullopt, kEveryNamespace}).IgnoreError();
  Become(view, Roles::PRIMARY, view.own.incarnation());
  SetProblem("");
  Log(Level::kInfo, absl::StrFormat("is the primary in term %d", view.record.term()));
  checkpointers_.TakeOver();
}

void Replica::AddSpares(const View& view) {
  const std::map<int, ChangeLog::Progress> followers = log_.followers();
  for (int replica = 0; replica < std::ssize(options_.peers); ++replica) {
    Spare& spare = spares_[replica];
    const auto found = followers.find(replica);
    if (found == followers.end()) {
      if (HasEnded(spare.fill)) Drop(replica, 0);
      if (replica == options_.index || spare.fill.valid()) continue;
      const Gossip::Sighting seen = gossip_->Of(replica);
      if (seen.FreshSince(spare.not_before)) BeginFill(view, replica, seen.info);
      continue;
    }
    const ChangeLog::Progress& progress = found->second;
    if (Names(view.record, progress.incarnation)) continue;
    if (!progress.required) {
      if (!HasEnded(spare.fill)) continue;
      if (const absl::Status filled = spare.fill.get(); !filled.ok()) {
        Log(Level::kWarning, absl::StrFormat("could not fill copy %d", replica), filled);
        Drop(replica, progress.incarnation);
        spare.not_before += kAfterFailedFill;
        continue;
      }
      spare.must_hold = log_.Require(progress.incarnation);
      spare.version = view.record.version();
    }
    // The other backups must have come as far, as it has no entries from before its cut to give
    // them.
    const bool all_hold = std::ranges::all_of(log_.followers(), [&](const auto& other) {
      return !other.second.required || other.second.held >= spare.must_hold;
    });
    // One at a time, as a change of the record ends every other that was to be made.
    if (all_hold) Consult(With(view.record, CopyOf(replica, progress.incarnation)));
    return;
  }
}

void Replica::BeginFill(const View& view, int replica, const v1::ReplicaInfo& info) {
  if (info.role() > Roles::FILLING || info.stopping() || info.resting()) return;
  if (info.on_gpu() == shard_.backend().is_host()) {
    return SetProblem(absl::StrFormat(
        "copy %d has another kind of device, and would compute other bits; check --device",
        replica));
  }
  Log(Level::kInfo, absl::StrFormat("fills copy %d", replica));
  ChangeLog::Target target = TargetOf(CopyOf(replica, NewRandomName()));
  target.replaces = info.copy().incarnation();
  spares_[replica].fill = std::async(std::launch::async, [this, target, term = view.record.term()] {
    absl::Status status = Fill(term, target, log_, state_, fill_bytes_);
    Wake();
    return status;
  });
}

void Replica::HandOver(const View& view) {
  const auto& backups = view.record.backups();
  // One that is stopping too takes itself off the record.
  const auto heir = std::ranges::find_if(backups, [&](const v1::Copy& backup) {
    return !gossip_->Of(backup.replica()).info.stopping();
  });
  const auto serve_on = [&] {
    if (handover_ != Handover::kNone) Become(view, Roles::PRIMARY, view.own.incarnation());
    handover_ = Handover::kNone;
    const bool alone = log_.followers().empty();
    const MutexLock lock(mutex_);
    switchover_ = 0;
    left_ = view.stopping && alone;
  };
  if (heir == backups.end() || !(view.stopping || view.switchover) || !arbiter_failure_.ok())
    return serve_on();
  if (handover_ == Handover::kNone) {
    Become(view, Roles::CHANGING, view.own.incarnation());
    handover_ = Handover::kEndingCalls;
  }
  if (handover_ == Handover::kEndingCalls) {
    if (const MutexLock lock(mutex_); calls_ > 0) return;
    checkpointers_.StepDown();
    state_.Apply(change::TurnAwayParts{}).IgnoreError();
    handover_ = Handover::kFlushing;
  }
  if (log_.lag() > 0) return;
  Record next = LedBy(view.record, *heir);
  *next.add_backups() = view.own;
  Consult(next);
}

}  // namespace embedshard::server
