#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <unordered_map>

#include "base/mutex.h"
#include "server/engine/limits.h"
#include "server/engine/op.h"

namespace embedshard::server {

// Lookups' validated features, kept for their updates. Any thread may call it.
class Tickets {
 public:
  explicit Tickets(int64_t most_bytes) : most_bytes_(most_bytes) {}

  // Returns the ticket, or 0 if the features alone are over the limit. The oldest make room.
  uint64_t Add(Op features);
  // A ticket can be used once.
  std::optional<Op> Take(uint64_t ticket);
  // The same for a lookup that has yet to be made. Neither kind of ticket serves for the other.
  uint64_t Hold(LookupOp lookup);
  std::optional<LookupOp> TakeHeld(uint64_t ticket);

  void Expire(Clock::time_point now);
  int64_t bytes() const;

 private:
  struct Entry {
    uint64_t ticket;
    LookupOp features;
    bool held;
    int64_t bytes;
    Clock::time_point made;
  };
  using Entries = std::list<Entry>;

  uint64_t Keep(LookupOp features, bool held);
  std::optional<LookupOp> Take(uint64_t ticket, bool held);
  LookupOp Remove(Entries::iterator entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t most_bytes_;
  mutable Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  std::unordered_map<uint64_t, Entries::iterator> by_ticket_ ABSL_GUARDED_BY(mutex_);
  int64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace embedshard::server
