// The threads that work through a checkpoint's files.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <stop_token>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace embedshard::server {

// How far a save or a restore has come, and whether to go on.
struct Pacer {
  absl::Status CheckGoingOn() const {
    return stop.stop_requested() ? absl::AbortedError("the lease has ended") : absl::OkStatus();
  }

  std::stop_token stop;
  std::atomic<int64_t> bytes = 0;
  std::atomic<int64_t> total_bytes = 0;
};

// Calls `step` on a few threads, each with a buffer of its own, until it returns false on
// each or fails on one. That bounds the memory, and lets the disk, the device and the checksums
// work at once.
absl::Status InParallel(int64_t files, int64_t buffer_bytes, kernels::Backend& backend,
                        absl::FunctionRef<absl::StatusOr<bool>(std::span<char>)> step,
                        bool pinned = true);

}  // namespace embedshard::server
