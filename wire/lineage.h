// Tells a shard that has been started from an older copy of its saved state.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "absl/status/status.h"

namespace embedshard::wire {

// A run is one process's time of serving a shard's rows. Each has a random name, and hands the list
// of all so far to the next in its saved state. This is the first and the last of such a list.
struct Lineage {
  static Lineage Of(std::span<const uint64_t> runs) {
    return runs.empty() ? Lineage() : Lineage{runs.front(), runs.back()};
  }

  // Lists that start differently say nothing of each other: an older release keeps none.
  absl::Status CheckAmong(std::span<const uint64_t> runs) const {
    if (runs.empty() || runs.front() != first || runs.back() == last ||
        std::ranges::find(runs, last) != runs.end()) {
      return absl::OkStatus();
    }
    return absl::DataLossError(
        "the shard has been started from an older copy of its folder, and lacks updates that this "
        "client has seen; restore a checkpoint");
  }

  uint64_t first = 0;
  uint64_t last = 0;
};

}  // namespace embedshard::wire
