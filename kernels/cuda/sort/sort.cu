#include <algorithm>
#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_store.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/cuda/runtime/launch.cuh"
#include "kernels/cuda/runtime/status.h"
#include "kernels/cuda/sort/sort.h"

namespace embedshard::kernels::cuda {
namespace {

template <int kThreads, int kItems>
struct BlockSorter {
  static constexpr int kDigitBits = 5;
  using Load = cub::BlockLoad<uint32_t, kThreads, kItems, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Sort = cub::BlockRadixSort<uint32_t, kThreads, kItems, uint32_t, kDigitBits>;
  union Storage {
    typename Load::TempStorage load;
    typename Sort::TempStorage sort;
  };
};

// A block sorts one range, with kItems pairs in each thread's registers.
template <int kThreads, int kItems>
__global__ void __launch_bounds__(kThreads)
    SortInBlocksKernel(Pairs from, Pairs to, const SortRange* ranges) {
  using Sorter = BlockSorter<kThreads, kItems>;
  extern __shared__ uint4 shared[];
  auto& storage = *reinterpret_cast<typename Sorter::Storage*>(shared);
  const SortRange range = ranges[blockIdx.x];
  AwaitPreviousKernel();

  // The filler has the largest key and comes last, so a stable sort leaves it there.
  uint32_t keys[kItems];
  uint32_t values[kItems];
  typename Sorter::Load(storage.load).Load(from.keys + range.first, keys, range.count, ~0U);
  __syncthreads();
  typename Sorter::Load(storage.load).Load(from.values + range.first, values, range.count, 0U);
  __syncthreads();
  typename Sorter::Sort(storage.sort).SortBlockedToStriped(keys, values, 0, range.bits);
  cub::StoreDirectStriped<kThreads>(threadIdx.x, to.keys + range.first, keys, range.count);
  cub::StoreDirectStriped<kThreads>(threadIdx.x, to.values + range.first, values, range.count);
}

template <int kThreads, int kItems>
absl::Status Launch(Pairs from, Pairs to, std::span<const SortRange> ranges,
                    const SortRange* staged, Queue& queue) {
  constexpr int kBytes = sizeof(typename BlockSorter<kThreads, kItems>::Storage);
  const auto kernel = SortInBlocksKernel<kThreads, kItems>;
  if constexpr (kBytes > 48 << 10) {
    ES_RETURN_IF_ERROR(
        ToStatus(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes),
                 "reserving shared memory"));
  }
  const Grid grid{static_cast<unsigned>(ranges.size()), kThreads, kBytes};
  return LaunchEarly(kernel, grid, "sorting ids", queue, from, to, staged);
}

cudaError_t DeviceSort(void* scratch, size_t& bytes, Pairs from, Pairs to, const SortRange& range,
                       cudaStream_t stream) {
  return cub::DeviceRadixSort::SortPairs(scratch, bytes, from.keys, to.keys, from.values, to.values,
                                         range.count, 0, range.bits, stream);
}

}  // namespace

absl::Status SortInBlocks(Pairs from, Pairs to, std::span<const SortRange> ranges,
                          const SortRange* staged, Queue& queue) {
  // A block's time follows its capacity, not its load, so take the smallest that fits.
  const uint32_t longest = std::ranges::max(ranges, {}, &SortRange::count).count;
  if (longest <= 256 * 4) return Launch<256, 4>(from, to, ranges, staged, queue);
  if (longest <= 512 * 8) return Launch<512, 8>(from, to, ranges, staged, queue);
  if (longest <= 512 * 16) return Launch<512, 16>(from, to, ranges, staged, queue);
  static_assert(kLongestBlockSort == 512 * 24);
  return Launch<512, 24>(from, to, ranges, staged, queue);
}

absl::StatusOr<size_t> SortOnDeviceScratchBytes(const SortRange& range) {
  size_t bytes = 0;
  ES_RETURN_IF_ERROR(ToStatus(DeviceSort(nullptr, bytes, {}, {}, range, nullptr), "sizing a sort"));
  return bytes;
}

absl::Status SortOnDevice(Pairs from, Pairs to, const SortRange& range,
                          std::span<std::byte> scratch, cudaStream_t stream) {
  const auto at = [&](Pairs pairs) {
    return Pairs{pairs.keys + range.first, pairs.values + range.first};
  };
  size_t bytes = scratch.size();
  return ToStatus(DeviceSort(scratch.data(), bytes, at(from), at(to), range, stream),
                  "sorting ids");
}

}  // namespace embedshard::kernels::cuda
