#pragma once

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "base/mutex.h"

namespace embedshard::server {

// How this shard's saves have gone, for `status` and the metrics. Any thread may call it.
class LastSave {
 public:
  // Of the latest save that was tried.
  absl::Status result() const {
    const MutexLock lock(mutex_);
    return result_;
  }
  void set_result(const absl::Status& result) {
    const MutexLock lock(mutex_);
    result_ = result;
  }

  // Of the latest checkpoint, in Unix seconds, or 0 if there is none.
  int64_t time() const { return time_; }
  void set_time(int64_t time) { time_ = time; }

 private:
  mutable Mutex mutex_;
  absl::Status result_ ABSL_GUARDED_BY(mutex_);
  std::atomic<int64_t> time_ = 0;
};

}  // namespace embedshard::server
