#include <cub/device/device_radix_sort.cuh>

#include "base/status_macros.h"
#include "kernels/cuda/runtime/status.h"
#include "kernels/cuda/sort/sort.h"

namespace embedshard::kernels::cuda {
namespace {

cudaError_t DeviceSort(void* scratch, size_t& bytes, Pairs from, Pairs to, const SortRange& range,
                       cudaStream_t stream) {
  return cub::DeviceRadixSort::SortPairs(scratch, bytes, from.keys, to.keys, from.values, to.values,
                                         range.count, 0, range.bits, stream);
}

}  // namespace

absl::StatusOr<size_t> SortOnDeviceScratchBytes(const SortRange& range) {
  size_t bytes = 0;
  ES_RETURN_IF_ERROR(ToStatus(DeviceSort(nullptr, bytes, {}, {}, range, nullptr), "sizing a sort"));
  return bytes;
}

absl::Status SortOnDevice(Pairs from, Pairs to, const SortRange& range,
                          std::span<std::byte> scratch, cudaStream_t stream) {
  size_t bytes = scratch.size();
  return ToStatus(DeviceSort(scratch.data(), bytes, from, to, range, stream), "sorting ids");
}

}  // namespace embedshard::kernels::cuda
