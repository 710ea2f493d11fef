#include "server/replication/inbox.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"

namespace embedshard::server {

absl::StatusOr<int64_t> Inbox::Add(std::vector<SharedEntry> entries, int64_t safe) {
  const MutexLock lock(mutex_);
  for (SharedEntry& entry : entries) {
    const int64_t number = entry->message.number();
    if (entry->message.has_begin_copy()) {
      for (const SharedEntry& old : std::exchange(queue_, {})) weight_ -= WeightOf(*old);
      tail_ = {.last = number, .safe = number};
      failure_ = absl::OkStatus();
      ++fills_;
    } else if (number == tail_.last + 1) {
      tail_.Add(entry);
    } else if (number > tail_.last) {
      return absl::FailedPreconditionError(
          absl::StrFormat("got entry %d, want %d", number, tail_.last + 1));
    } else if (number != 0) {
      continue;
    }
    weight_ += WeightOf(*entry);
    queue_.push_back(std::move(entry));
    changed_.notify_all();
  }
  if (!failure_.ok()) return absl::FailedPreconditionError(failure_.message());
  tail_.NoteSafe(safe);
  return tail_.last;
}

void Inbox::WhenRoom(std::function<void()> then) {
  MutexLock lock(mutex_);
  if (weight_ > kWindowBytes) return waiting_.push_back(std::move(then));
  lock.unlock();
  then();
}

absl::Status Inbox::failure() const {
  const MutexLock lock(mutex_);
  return failure_;
}

int64_t Inbox::lag() const {
  const MutexLock lock(mutex_);
  return std::ssize(queue_);
}

absl::StatusOr<Tail> Inbox::Finish() {
  MutexLock lock(mutex_);
  while (weight_ > 0) changed_.wait(lock);
  Tail tail = std::exchange(tail_, {});
  ES_RETURN_IF_ERROR(std::exchange(failure_, absl::OkStatus()));
  return tail;
}

void Inbox::Resume(Tail tail) {
  const MutexLock lock(mutex_);
  tail_ = std::move(tail);
}

void Inbox::Run(const std::stop_token& stop) {
  MutexLock lock(mutex_);
  const auto any = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !queue_.empty(); };
  while (changed_.wait(lock, stop, any) && !stop.stop_requested()) {
    SharedEntry entry = std::move(queue_.front());
    queue_.pop_front();
    const int64_t fill = fills_;
    absl::Status status = failure_;
    lock.unlock();
    if (status.ok() && entry->message.has_begin_copy()) status = before_copy_();
    if (status.ok()) status = Follow(*entry, state_);
    const int64_t weight = WeightOf(*std::exchange(entry, nullptr));
    lock.lock();
    if (fill == fills_) failure_ = status;
    weight_ -= weight;
    changed_.notify_all();
    if (weight_ > kWindowBytes || waiting_.empty()) continue;
    const auto waiting = std::exchange(waiting_, {});
    lock.unlock();
    for (const std::function<void()>& then : waiting) then();
    lock.lock();
  }
}

}  // namespace embedshard::server
