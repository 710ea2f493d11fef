#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "server/replication/tail.h"

namespace embedshard::server {

// A backup's side of the log. It holds entries, and applies them in order on a thread of its own.
// Any thread may call it.
class Inbox {
 public:
  // `before_copy` is called on that thread as a fill begins.
  Inbox(ShardState& state, std::function<absl::Status()> before_copy)
      : state_(state), before_copy_(std::move(before_copy)) {}

  // Holds those entries that it has not had, and returns the latest number. Never waits.
  absl::StatusOr<int64_t> Add(std::vector<SharedEntry> entries, int64_t safe);
  // Calls `then`, perhaps on the inbox's thread, once there is room for more.
  void WhenRoom(std::function<void()> then);

  // Why the copy differs from its primary, if it does. It then applies nothing until the next fill.
  absl::Status failure() const;
  int64_t lag() const;

  // Waits until all that it holds has been applied, and gives up the tail.
  absl::StatusOr<Tail> Finish();
  void Resume(Tail tail);

 private:
  void Run(const std::stop_token& stop);

  ShardState& state_;
  const std::function<absl::Status()> before_copy_;
  mutable Mutex mutex_;
  std::condition_variable_any changed_;
  Tail tail_ ABSL_GUARDED_BY(mutex_);
  std::deque<SharedEntry> queue_ ABSL_GUARDED_BY(mutex_);
  int64_t weight_ ABSL_GUARDED_BY(mutex_) = 0;  // Of those, and of the one that is being applied.
  int64_t fills_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::function<void()>> waiting_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_{[this](const std::stop_token& stop) { Run(stop); }};  // Last, to stop first.
};

}  // namespace embedshard::server
