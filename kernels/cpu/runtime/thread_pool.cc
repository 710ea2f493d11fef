#include "kernels/cpu/runtime/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <system_error>

namespace embedshard::kernels::cpu {
namespace {

// About what sleeping and waking cost. It bridges the gaps between the loops of one call.
constexpr std::chrono::microseconds kPollTime{50};

template <typename Condition>
void PollBriefly(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPollTime;
  while (!condition() && std::chrono::steady_clock::now() < deadline) {
  }
}

}  // namespace

struct ThreadPool::Loop {
  void Drain() {
    for (int64_t i = next++; i < count; i = next++) task(i);
  }

  int64_t count;
  absl::FunctionRef<void(int64_t)> task;
  std::atomic<int64_t> next = 0;
};

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) {
    try {
      workers_.emplace_back([this] { Work(); });
    } catch (const std::system_error&) {
      break;
    }
  }
}

ThreadPool::~ThreadPool() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    ++posts_;
  }
  posted_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Run(int64_t count, absl::FunctionRef<void(int64_t)> task) {
  const int64_t helpers = std::min<int64_t>(count, threads()) - 1;
  if (helpers <= 0) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  Loop loop{.count = count, .task = task};
  MutexLock lock(mutex_);
  loop_ = &loop;
  ++posts_;
  lock.unlock();
  for (int64_t i = 0; i < helpers; ++i) posted_.notify_one();

  loop.Drain();

  PollBriefly([this] { return joined_ == 0; });
  lock.lock();
  loop_ = nullptr;
  left_.wait(lock, [this] { return joined_ == 0; });
}

void ThreadPool::Work() {
  uint64_t seen = 0;
  const auto has_news = [&] { return posts_ != seen; };
  while (true) {
    PollBriefly(has_news);
    MutexLock lock(mutex_);
    posted_.wait(lock, has_news);
    if (stopping_) return;
    seen = posts_;
    Loop* const loop = loop_;
    if (loop == nullptr) continue;
    ++joined_;
    lock.unlock();
    loop->Drain();
    lock.lock();
    if (--joined_ == 0) left_.notify_one();
  }
}

}  // namespace embedshard::kernels::cpu
