#include "base/task_queue.h"

#include <utility>

namespace embedshard {

TaskQueue::~TaskQueue() {
  MutexLock lock(mutex_);
  stopping_ = true;
  posted_.notify_all();
  while (!threads_.empty()) {  // A task may post another.
    std::vector<std::jthread> joining = std::exchange(threads_, {});
    lock.unlock();
    joining.clear();
    lock.lock();
  }
}

void TaskQueue::Post(std::function<void()> task) {
  const MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  if (tasks_.size() > idle_ && threads_.size() < most_threads_) {
    threads_.emplace_back([this] { Work(); });
  } else {
    posted_.notify_one();
  }
}

void TaskQueue::Work() {
  MutexLock lock(mutex_);
  while (true) {
    ++idle_;
    posted_.wait(
        lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !tasks_.empty() || stopping_; });
    --idle_;
    if (tasks_.empty()) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
  }
}

}  // namespace embedshard
