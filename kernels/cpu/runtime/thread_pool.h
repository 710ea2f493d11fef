#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/mutex.h"

namespace embedshard::kernels::cpu {

// Runs parallel loops. The caller works too and never waits for a worker to wake, so a busy host
// costs parallelism but no latency. Idle workers poll for some microseconds and then sleep.
class ThreadPool {
 public:
  // `threads` counts the caller. If the system grants fewer, the pool uses those that it gets.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls task(i) once for each i in [0, count), and returns when all have returned. Tasks must not
  // throw. One thread at a time may call this, but a loop of one task is a plain call, which any
  // thread or task may make.
  void Run(int64_t count, absl::FunctionRef<void(int64_t)> task);

 private:
  struct Loop;

  void Work();

  // The atomics change only under the mutex. They are atomic so that they can be polled without it.
  Mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable left_;
  Loop* loop_ ABSL_GUARDED_BY(mutex_) = nullptr;  // Null when workers may no longer join.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<uint64_t> posts_ = 0;
  std::atomic<int> joined_ = 0;
  std::vector<std::thread> workers_;
};

}  // namespace embedshard::kernels::cpu
