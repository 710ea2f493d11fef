#include "server/replication/log.h"

#include <algorithm>
#include <future>
#include <iterator>
#include <utility>

#include "base/status_macros.h"
#include "table/checks.h"
#include "wire/shortage.h"

namespace embedshard::server {
namespace {

// A follower that has died is removed long before this, unless the arbiter has gone too.
constexpr std::chrono::seconds kLongestWait(20);

absl::Status CheckPresent(const TablePartition& table, const Shard& shard) {
  if (shard.Has(table)) return absl::OkStatus();
  return InTable(table.name(), absl::NotFoundError("it was dropped"));
}

absl::Status CheckPresent(const Op& op, const Shard& shard) {
  for (const auto& table : op.tables) ES_RETURN_IF_ERROR(CheckPresent(*table, shard));
  return absl::OkStatus();
}

// A backup finds tables by name. So a change whose table has been dropped since it was validated
// must end as if it had come after the drop.
absl::Status CheckTables(Change& change, const Shard& shard) {
  if (auto* const added = std::get_if<change::AddPart>(&change)) {
    absl::Status status = CheckPresent(added->part.op, shard);
    for (const RowsOp& write : added->part.writes) status.Update(CheckPresent(write, shard));
    if (!status.ok()) {
      added->part = {.rank = added->part.rank, .kind = Part::Kind::kFail, .failure = status};
    }
  } else if (const auto* const opened = std::get_if<change::OpenRank>(&change)) {
    for (const auto& [name, table] : opened->definition.tables) {
      ES_RETURN_IF_ERROR(CheckPresent(*table, shard));
    }
  }
  return absl::OkStatus();
}

bool MayBeLarge(const Change& change) {
  return std::visit(
      [](const auto& kind) { return requires { kind.op; } || requires { kind.part; }; }, change);
}

}  // namespace

absl::StatusOr<Applied> ChangeLog::Record(Change change, Make make) {
  if (MayBeLarge(change)) ES_RETURN_IF_ERROR(AwaitRoom());
  return Turn(*this).Record(std::move(change), make);
}

absl::Status ChangeLog::AwaitRoom() {
  MutexLock lock(mutex_);
  const auto room = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return term_ == 0 || std::ranges::all_of(followers_, [](const Follower& follower) {
             return follower.weight <= kWindowBytes;
           });
  };
  if (taken_.wait_for(lock, kLongestWait, room)) return absl::OkStatus();
  return absl::UnavailableError("a backup of the shard does not keep up");
}

absl::StatusOr<Applied> ChangeLog::Turn::Record(Change change, Make make) const {
  MutexLock lock(log_.mutex_);
  if (log_.term_ == 0) return NotPrimary();
  const bool followed = !log_.followers_.empty();
  lock.unlock();
  Entry entry;
  if (followed) {
    ES_RETURN_IF_ERROR(CheckTables(change, log_.shard_));
    absl::StatusOr<Entry> encoded = Encode(change, log_.shard_);
    if (!encoded.ok()) return RetryIfShort(log_.shard_.Watch(encoded.status()));
    entry = *std::move(encoded);
  }
  lock.lock();
  entry.message.set_number(log_.begun_ = log_.tail_.last + 1);
  lock.unlock();
  absl::StatusOr<Applied> applied = make(std::move(change));
  // The change may be half made. No reply that could show it will ever leave.
  if (followed && !log_.shard_.health().ok()) return applied;

  NoteResult(applied, entry.message);
  if (entry.message.has_nothing()) entry.payload = {};
  const auto shared = std::make_shared<const Entry>(std::move(entry));
  lock.lock();
  log_.tail_.Add(shared);
  for (Follower& follower : log_.followers_) {
    if (!follower.progress.failure.ok()) continue;
    follower.queue.push_back(shared);
    follower.weight += WeightOf(*shared);
  }
  log_.to_send_.notify_all();
  if (!followed) log_.tail_.NoteSafe(log_.tail_.last);
  return applied;
}

absl::StatusOr<int64_t> ChangeLog::Turn::AddFollower(int64_t term, Target target) const {
  const MutexLock lock(log_.mutex_);
  if (log_.term_ != term) return NotPrimary();
  log_.Start(std::move(target), /*required=*/false);
  return log_.tail_.last;
}

absl::Status ChangeLog::Turn::SendTo(uint64_t incarnation, Entry entry) const {
  const MutexLock lock(log_.mutex_);
  ES_ASSIGN_OR_RETURN(Follower* const follower, log_.FindWell(incarnation));
  follower->progress.own_weight += WeightOf(entry);
  follower->queue.push_back(std::make_shared<const Entry>(std::move(entry)));
  log_.to_send_.notify_all();
  return absl::OkStatus();
}

absl::Status ChangeLog::AwaitOwn(uint64_t incarnation, int64_t weight) {
  MutexLock lock(mutex_);
  while (true) {
    ES_ASSIGN_OR_RETURN(const Follower* const follower, FindWell(incarnation));
    if (follower->progress.own_weight <= weight) return absl::OkStatus();
    taken_.wait(lock);
  }
}

ChangeLog::Follower* ChangeLog::Find(uint64_t incarnation) {
  for (Follower& follower : followers_) {
    if (follower.target.incarnation == incarnation) return &follower;
  }
  return nullptr;
}

absl::StatusOr<ChangeLog::Follower*> ChangeLog::FindWell(uint64_t incarnation) {
  Follower* const follower = Find(incarnation);
  if (follower == nullptr || term_ == 0) return absl::AbortedError("the copy has been given up");
  ES_RETURN_IF_ERROR(follower->progress.failure);
  return follower;
}

void ChangeLog::Start(Target target, bool required) {
  Follower& follower = followers_.emplace_back();
  follower.progress = {.incarnation = target.incarnation, .required = required};
  follower.target = std::move(target);
  if (required) follower.queue = tail_.entries;
  for (const SharedEntry& entry : follower.queue) follower.weight += WeightOf(*entry);
  follower.sender = std::jthread(
      [this, &follower, term = term_](const std::stop_token& stop) { Send(follower, term, stop); });
}

void ChangeLog::Open(int64_t term, Tail tail, std::vector<Target> backups) {
  const MutexLock lock(mutex_);
  term_ = term;
  tail_ = std::move(tail);
  begun_ = tail_.last;
  wanted_ = sends_ + 1;
  for (Target& backup : backups) Start(std::move(backup), /*required=*/true);
}

Tail ChangeLog::Close() {
  MutexLock lock(mutex_);
  term_ = 0;
  const std::vector<Waiter> waiters = std::exchange(waiters_, {});
  taken_.notify_all();
  lock.unlock();
  for (const Waiter& waiter : waiters) waiter.then(NotPrimary());

  std::list<Follower> followers;  // Their threads end once the locks are free.
  const MutexLock turn(order_);
  const MutexLock again(mutex_);
  followers.swap(followers_);
  for (Follower& follower : followers) follower.sender.request_stop();
  return std::exchange(tail_, {});
}

int64_t ChangeLog::Require(uint64_t incarnation) {
  const MutexLock lock(mutex_);
  if (Follower* const follower = Find(incarnation)) follower->progress.required = true;
  to_send_.notify_all();
  return begun_;
}

void ChangeLog::Remove(uint64_t incarnation) {
  std::list<Follower> removed;  // Its thread ends once the lock is free.
  const MutexLock lock(mutex_);
  const auto found = std::ranges::find(followers_, incarnation,
                                       [](const Follower& one) { return one.target.incarnation; });
  if (found == followers_.end()) return;
  removed.splice(removed.end(), followers_, found);
  taken_.notify_all();
  Release();
}

ChangeLog::Mark ChangeLog::Arrive(bool confirm) {
  const MutexLock lock(mutex_);
  if (confirm) {
    wanted_ = sends_ + 1;
    to_send_.notify_all();
  }
  return {term_, sends_ + 1};
}

void ChangeLog::WhenSafe(Mark mark, Then then) {
  const bool healthy = shard_.health().ok();
  MutexLock lock(mutex_);
  if (term_ == 0 || term_ != mark.term || (!healthy && !followers_.empty())) {
    lock.unlock();
    return then(NotPrimary());
  }
  waiters_.push_back({mark.send, begun_, std::move(then)});
  // An entry that is about to be sent asks the same question.
  if (begun_ == tail_.last && wanted_ < mark.send) to_send_.notify_all();
  wanted_ = std::max(wanted_, mark.send);
  Release();
}

absl::Status ChangeLog::Confirm() {
  const auto promise = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> result = promise->get_future();
  WhenSafe(Arrive(/*confirm=*/true),
           [promise](const absl::Status& status) { promise->set_value(status); });
  return result.wait_for(kLongestWait) == std::future_status::ready ? result.get() : NotPrimary();
}

void ChangeLog::Release() {
  if (term_ == 0) return;
  int64_t held = begun_;
  int64_t confirmed = INT64_MAX;
  for (const Follower& follower : followers_) {
    if (!follower.progress.required) continue;
    held = std::min(held, follower.progress.held);
    confirmed = std::min(confirmed, follower.confirmed);
  }
  tail_.NoteSafe(std::min(held, tail_.last));
  const auto going = std::ranges::stable_partition(waiters_, [&](const Waiter& waiter) {
    return waiter.number > held || waiter.send > confirmed;
  });
  if (going.empty()) return;
  const std::vector<Waiter> released(std::make_move_iterator(going.begin()),
                                     std::make_move_iterator(going.end()));
  waiters_.erase(going.begin(), going.end());
  mutex_.unlock();
  for (const Waiter& waiter : released) waiter.then(absl::OkStatus());
  mutex_.lock();
}

std::map<int, ChangeLog::Progress> ChangeLog::followers() const {
  std::map<int, Progress> all;
  const MutexLock lock(mutex_);
  for (const Follower& follower : followers_) all[follower.target.replica] = follower.progress;
  return all;
}

int64_t ChangeLog::last() const {
  const MutexLock lock(mutex_);
  return tail_.last;
}

int64_t ChangeLog::lag() const {
  const MutexLock lock(mutex_);
  return std::ssize(tail_.entries);
}

}  // namespace embedshard::server
