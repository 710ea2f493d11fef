#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace embedshard::kernels::cuda {

absl::StatusOr<size_t> RunningSumScratchBytes(uint32_t count);
// Enqueues values[i] += values[i - 1] for each i in turn.
absl::Status RunningSum(uint32_t* values, uint32_t count, std::span<std::byte> scratch,
                        cudaStream_t stream);

}  // namespace embedshard::kernels::cuda
