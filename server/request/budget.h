#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "server/engine/limits.h"

namespace embedshard::server {

// Bounds the payloads in flight. Lookups and updates are counted apart, and a writer that has one
// part in is let in with the rest: otherwise the ranks that wait could keep out the lookup or the
// part that would free them. Any thread may call it, and it must outlive its charges.
class Budget {
 public:
  // Held for as long as the bytes are.
  using Charge = std::shared_ptr<void>;

  // However small a payload is, it takes a block and some bookkeeping.
  static constexpr int64_t kLeastCharge = 4096;

  explicit Budget(const Limits& limits) : limits_(limits) {}

  // `writer` is 0 for all but parts. A call that already holds `held` bytes does not wait for
  // itself. UNAVAILABLE if there is no room now.
  absl::StatusOr<Charge> Admit(uint64_t writer, int64_t bytes, int64_t held = 0);

  int64_t lookup_bytes() const;
  int64_t update_bytes() const;

 private:
  struct Account {
    int64_t bytes = 0;
    int64_t charges = 0;
  };

  const Limits limits_;
  mutable Mutex mutex_;
  int64_t lookup_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t update_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, Account> accounts_ ABSL_GUARDED_BY(mutex_);  // By writer.
};

}  // namespace embedshard::server
