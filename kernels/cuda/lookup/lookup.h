// The three ways to look features up. Each enqueues its work for all the features that it is given.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "kernels/batch.h"
#include "kernels/cuda/runtime/queue.h"

namespace embedshard::kernels::cuda {

struct FeatureLookup {
  const Feature& feature;
  const TableView& table;
  const MatrixView& output;
};

// One group of threads sums a whole bag, so a longer bag than this would keep the GPU waiting.
inline constexpr int64_t kLongestShortBag = 256;

// No pooling, or sums and means of short bags.
absl::Status PoolShortBags(std::span<const FeatureLookup> lookups, Queue& queue);

// Sums and means of bags of any length, in features that have ids. Takes `scratch` as well as the
// queue's.
absl::Status PoolLongBags(std::span<const FeatureLookup> lookups, Scratch& scratch, Queue& queue);

// Takes the queue's scratch.
absl::Status PoolByMax(std::span<const FeatureLookup> lookups, Queue& queue);

}  // namespace embedshard::kernels::cuda
