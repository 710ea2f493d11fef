#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sums/bags.cuh"

namespace embedshard::kernels::cuda {

struct CountSegment {
  int64_t blocks() const { return DivideUp(bags.count, kBlockThreads / kWarpSize); }

  Bags bags;
  int32_t* counts = nullptr;
};

// Enqueues counts[b] = the number of ids in bag b that are not padding.
absl::Status CountBags(const std::vector<CountSegment>& segments, Queue& queue);

}  // namespace embedshard::kernels::cuda
