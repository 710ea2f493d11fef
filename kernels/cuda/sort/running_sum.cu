#include <cub/device/device_scan.cuh>

#include "base/status_macros.h"
#include "kernels/cuda/runtime/status.h"
#include "kernels/cuda/sort/running_sum.h"

namespace embedshard::kernels::cuda {
namespace {

absl::Status Scan(void* scratch, size_t& bytes, uint32_t* values, uint32_t count,
                  cudaStream_t stream) {
  return ToStatus(cub::DeviceScan::InclusiveSum(scratch, bytes, values, values, count, stream),
                  "counting ids");
}

}  // namespace

absl::StatusOr<size_t> RunningSumScratchBytes(uint32_t count) {
  size_t bytes = 0;
  ES_RETURN_IF_ERROR(Scan(nullptr, bytes, nullptr, count, nullptr));
  return bytes;
}

absl::Status RunningSum(uint32_t* values, uint32_t count, std::span<std::byte> scratch,
                        cudaStream_t stream) {
  size_t bytes = scratch.size();
  return Scan(scratch.data(), bytes, values, count, stream);
}

}  // namespace embedshard::kernels::cuda
