#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "base/mutex.h"

namespace embedshard::server {

// Holds up some kind of call for a while. A call that waits takes no thread. Any thread may call
// it.
class Gate {
 public:
  enum class Entry : uint8_t { kIn, kWaiting, kTurnedAway };

  // After kIn, call Leave. After kWaiting, `again` is called when the gate opens.
  Entry Enter(std::function<void()> again) {
    const MutexLock lock(mutex_);
    if (!closed_) {
      ++inside_;
      return Entry::kIn;
    }
    if (waiting_.size() == kMostWaiting) return Entry::kTurnedAway;
    waiting_.push_back(std::move(again));
    return Entry::kWaiting;
  }

  void Leave() {
    const MutexLock lock(mutex_);
    --inside_;
  }

  // Returns whether all that were in have left.
  bool Close() {
    const MutexLock lock(mutex_);
    closed_ = true;
    return inside_ == 0;
  }

  void Open() {
    MutexLock lock(mutex_);
    closed_ = false;
    const std::vector<std::function<void()>> waiting = std::exchange(waiting_, {});
    lock.unlock();
    for (const std::function<void()>& again : waiting) again();
  }

 private:
  static constexpr size_t kMostWaiting = 1024;

  Mutex mutex_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  int inside_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::function<void()>> waiting_ ABSL_GUARDED_BY(mutex_);
};

// For the calls that change tables without a writer, while a checkpoint is cut.
struct Gates {
  bool Close() {
    const bool empty = changes.Close();
    return drops.Close() && empty;
  }

  Gate changes;  // Opens once the cut has been made.
  Gate drops;    // Opens when the lease ends.
};

}  // namespace embedshard::server
