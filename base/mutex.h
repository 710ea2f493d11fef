// The standard mutex and its lock, with the annotations that let Clang check ABSL_GUARDED_BY.
#pragma once

#include <mutex>

#include "absl/base/thread_annotations.h"

namespace embedshard {

class ABSL_LOCKABLE Mutex : public std::mutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { std::mutex::lock(); }
  bool try_lock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) { return std::mutex::try_lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { std::mutex::unlock(); }
};

// A condition variable can wait on it. Mark the predicate ABSL_EXCLUSIVE_LOCKS_REQUIRED.
class ABSL_SCOPED_LOCKABLE MutexLock : public std::unique_lock<std::mutex> {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : unique_lock(mutex) {}
  MutexLock(Mutex& mutex, std::adopt_lock_t held) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex)
      : unique_lock(mutex, held) {}
  ~MutexLock() ABSL_UNLOCK_FUNCTION() {}  // NOLINT(modernize-use-equals-default)

  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { unique_lock::lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { unique_lock::unlock(); }
};

}  // namespace embedshard
