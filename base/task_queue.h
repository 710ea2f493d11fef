#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "base/mutex.h"

namespace embedshard {

// Threads that start tasks in the order of posting, and are
// themselves started only when a task finds none idle. Any thread may post.
class TaskQueue {
 public:
  explicit TaskQueue(int most_threads) : most_threads_(most_threads) {}
  // Finishes every task that was posted.
  ~TaskQueue();

  void Post(std::function<void()> task);

 private:
  void Work();

  const size_t most_threads_;
  Mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  size_t idle_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard
