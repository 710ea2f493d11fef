// Stable radix sorts of 32-bit pairs, on the low `bits` bits of their keys.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/cuda/runtime/queue.h"

namespace embedshard::kernels::cuda {

struct Pairs {
  uint32_t* keys = nullptr;
  uint32_t* values = nullptr;
};

struct SortRange {
  uint32_t count = 0;
  int bits = 0;
};

absl::StatusOr<size_t> SortOnDeviceScratchBytes(const SortRange& range);
// Enqueues a sort of one range, of any length, over the whole GPU.
absl::Status SortOnDevice(Pairs from, Pairs to, const SortRange& range,
                          std::span<std::byte> scratch, cudaStream_t stream);

}  // namespace embedshard::kernels::cuda
