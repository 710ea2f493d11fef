#include "kernels/cuda/sums/count_bags.cuh"

namespace embedshard::kernels::cuda {
namespace {

// A warp takes a bag. What lies past a bag's first kWarpShare ids is counted by the whole block.
__global__ void CountBagsKernel(SegmentList<CountSegment> list) {
  constexpr uint32_t kWarps = kBlockThreads / kWarpSize;
  constexpr uint32_t kWarpShare = 256;
  __shared__ int counts[kWarps];
  const auto [segment, block] = list.Find();
  const Bags bags = segment.bags;
  const uint32_t first = block * kWarps;
  const uint32_t warp = threadIdx.x / kWarpSize;
  if (threadIdx.x < kWarps) counts[threadIdx.x] = 0;
  __syncthreads();

  const auto count = [&](uint32_t slot, uint32_t begin, uint32_t end, uint32_t stride) {
    int found = 0;
#pragma unroll 8
    for (uint32_t i = begin; i < end; i += stride) found += bags.Id(i) != bags.padding;
    if (found != 0) atomicAdd(&counts[slot], found);
  };
  for (uint32_t slot = 0; slot < min(kWarps, bags.count - first); ++slot) {
    const uint32_t begin = bags.Begin(first + slot);
    const uint32_t end = bags.Begin(first + slot + 1);
    if (slot == warp) {
      count(slot, begin + threadIdx.x % kWarpSize, min(end, begin + kWarpShare), kWarpSize);
    }
    count(slot, begin + kWarpShare + threadIdx.x, end, kBlockThreads);
  }
  __syncthreads();
  if (threadIdx.x < min(kWarps, bags.count - first)) {
    segment.counts[first + threadIdx.x] = counts[threadIdx.x];
  }
}

}  // namespace

absl::Status CountBags(const std::vector<CountSegment>& segments, Queue& queue) {
  return LaunchSegments(CountBagsKernel, segments, "counting bags", queue);
}

}  // namespace embedshard::kernels::cuda
