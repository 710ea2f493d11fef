#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "base/task_queue.h"

namespace embedshard::client {

// Round trips that go on after their calls have returned. A lookup follows every step that was
// begun before it, and a step every such lookup, so each sees exactly the steps before it. Any
// thread may call it.
class Pipeline {
 public:
  enum class Kind : uint8_t { kStep, kLookup, kSave };  // Nothing follows a save.

  // Whoever starts one must wait for it before destroying what its work uses.
  struct Task {
    Kind kind;
    std::shared_future<absl::Status> result;
    std::atomic<bool> reported = false;
  };
  using Handle = std::shared_ptr<Task>;

  // The tasks that one must follow.
  class Turn {
   public:
    explicit Turn(std::vector<Handle> earlier) : earlier_(std::move(earlier)) {}
    bool has_come() const;
    void Await() const;

   private:
    std::vector<Handle> earlier_;
  };

  Handle Start(Kind kind, std::function<absl::Status()> work);
  // For work that awaits its turn itself, before anything that the earlier tasks could see.
  Handle StartAtOnce(Kind kind, std::function<absl::Status(const Turn&)> work);

  // These give CANCELLED if `interrupted` ends the wait.
  static absl::Status Await(const Task& task, const std::function<bool()>& interrupted);
  // Also gives the task's failure, to the first who asks.
  static absl::Status Collect(Task& task, const std::function<bool()>& interrupted);
  // Waits for all tasks of a kind, and collects those that are not lookups.
  absl::Status AwaitAll(Kind kind, const std::function<bool()>& interrupted);

 private:
  std::vector<Handle> Pending(Kind kind) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  std::vector<Handle> tasks_ ABSL_GUARDED_BY(mutex_);
  // A task waits only for earlier ones, and for other ranks.
  TaskQueue threads_{64};
};

}  // namespace embedshard::client
