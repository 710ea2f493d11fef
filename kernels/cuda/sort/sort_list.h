// A list of (key, value) pairs to sort: where they come from, and where they go.
#pragma once

#include <cuda_runtime_api.h>

#include <bit>
#include <cstdint>

#include "kernels/views.h"

namespace embedshard::kernels::cuda {

// Unsorted pairs. A pair in memory has its key in x and its value in y.
struct PairSource {
  static PairSource Stored(const uint2* pairs) {
    return {.words = reinterpret_cast<const uint32_t*>(pairs), .word_shift = 1};
  }

  // The pairs (keys[i], i / divisor), which need not be written out first.
  static PairSource Numbered(IndexView keys, uint32_t divisor) {
    const auto shift = static_cast<uint32_t>(31 + std::bit_width(divisor - 1));
    return {.words = static_cast<const uint32_t*>(keys.data()),
            .word_shift = keys.wide() ? 1U : 0U,
            .reciprocal = static_cast<uint32_t>(((uint64_t{1} << shift) + divisor - 1) / divisor),
            .reciprocal_shift = shift};
  }

#ifdef __CUDACC__
  __device__ uint32_t Key(uint32_t i) const { return __ldcg(words + (i << word_shift)); }
  __device__ uint32_t Value(uint32_t i) const {
    if (reciprocal == 0) return __ldcg(words + 2 * i + 1);
    return static_cast<uint32_t>(uint64_t{i} * reciprocal >> reciprocal_shift);
  }
#endif

  const uint32_t* words = nullptr;
  uint32_t word_shift = 0;
  uint32_t reciprocal = 0;  // Of the divisor, rounded up: exact for any i below 2^31.
  uint32_t reciprocal_shift = 0;
};

struct SortList {
  PairSource from;
  uint2* to = nullptr;  // Apart from `from`.
  uint32_t count = 0;   // At least 1. All lists together have fewer than 2^31.
  uint32_t keys = 0;    // Every key is below this.
};

}  // namespace embedshard::kernels::cuda
