#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/batch.h"
#include "wire/payload.h"

namespace embedshard::server {

// What updates count on the device. Updates of the same tables can go on adding to it, so that one
// which is left running copies nothing for it. Only the holder of the device may call it.
class Tally {
 public:
  struct Counts {
    uint64_t rows_updated = 0;
    uint64_t non_finite_rows = 0;
  };

  explicit Tally(wire::Pools& pools) : pools_(pools) {}

  // Device memory, with an element for each member. It may Collect first.
  absl::StatusOr<Counts*> For(std::span<const Batch::Member> members);
  // Waits for the device, and moves the counts to the tables' counters. `in_update`: the last
  // update has yet to add itself to their steps.
  absl::Status Collect(bool in_update = false);

 private:
  wire::Pools& pools_;
  std::vector<std::shared_ptr<TablePartition>> tables_;  // Empty if there is nothing to collect.
  int64_t updates_ = 0;
  kernels::Loan on_device_;
  kernels::Loan on_host_;
};

}  // namespace embedshard::server
