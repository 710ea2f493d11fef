#pragma once

#include <algorithm>
#include <atomic>
#include <set>

#include "base/mutex.h"
#include "table/namespace.h"

namespace embedshard::server {

// Which namespaces of a shard are under a lease. One on kEveryNamespace excludes all others. Any
// thread may call it.
class Leases {
 public:
  bool Take(const Namespace& scope) {
    const MutexLock lock(mutex_);
    const auto overlaps = [&](const Namespace& other) {
      return Covers(scope, other) || Covers(other, scope);
    };
    if (std::ranges::any_of(held_, overlaps)) return false;
    held_.insert(scope);
    any_ = true;
    return true;
  }

  void Release(const Namespace& scope) {
    const MutexLock lock(mutex_);
    held_.erase(scope);
    any_ = !held_.empty();
  }

  bool any() const { return any_; }
  std::atomic<int>& live_snapshots() { return live_snapshots_; }
  bool any_live_snapshot() const { return live_snapshots_ > 0; }

 private:
  Mutex mutex_;
  std::set<Namespace> held_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> any_ = false;
  std::atomic<int> live_snapshots_ = 0;
};

}  // namespace embedshard::server
