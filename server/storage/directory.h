#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/rules/directory.h"
#include "server/storage/shortlist.h"
#include "table/footprint.h"

namespace embedshard::server {

// Owns the arrays of a kernels::DirectoryView, and keeps its counts on the host. Whoever runs an
// operation on it reports what that did. Only the holder of the device may call it.
class Directory {
 public:
  static constexpr int64_t kBytesPerSlot = kIndexBytesPerSlot;
  static constexpr int64_t kMaxSlots = INT32_MAX;

  // `limit` is how many ids it is meant to hold between calls.
  Directory(kernels::Backend& backend, int64_t limit);

  kernels::DirectoryView view() const;
  int64_t limit() const { return limit_; }
  int64_t slots() const { return slots_; }
  int64_t live() const { return slots_ - free_count_; }
  int64_t spare() const { return free_count_; }
  int64_t bytes() const;
  // Slots released so far. An id keeps its slot for as long as this stays the same.
  int64_t released() const { return released_; }

  Shortlist& shortlist(bool by_frequency) { return by_frequency ? by_frequency_ : by_age_; }

  // How many slots to have so that `spare` are free: the least, and with room for later calls that
  // lack `missing` ids.
  int64_t LeastSlots(int64_t spare) const;
  int64_t AmpleSlots(int64_t spare, int64_t missing) const;

  // Waits for the device. A failure leaves the directory as it was.
  absl::Status Grow(int64_t slots);
  // Clears the index of erased entries if `missing` more ids would crowd it.
  absl::Status Refresh(int64_t missing);

  // For an alter. `steps` is how far the table's step is moved, which leaves each id as old as it
  // is. Waits for the device.
  absl::Status Alter(int64_t limit, int64_t steps);

  void Inserted(int64_t count);
  void Released(int64_t count);

 private:
  absl::Status Reindex();

  kernels::Backend& backend_;
  int64_t limit_;
  const std::unique_ptr<kernels::Region> entries_, ids_, usage_, free_slots_;
  int64_t slots_ = 0;
  int64_t free_count_ = 0;
  int64_t released_ = 0;
  int64_t used_entries_ = 0;  // At least as many as are not empty.
  Shortlist by_age_{false};
  Shortlist by_frequency_{true};
};

}  // namespace embedshard::server
