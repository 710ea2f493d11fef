#include <vector>

#include "kernels/cuda/lookup/lookup.h"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sums/bags.cuh"
#include "kernels/rules/half.h"

namespace embedshard::kernels::cuda {
namespace {

constexpr uint32_t kIdsPerThread = 16;

// A candidate for one output element. A larger value, and then an earlier position, compares
// greater, so an integer maximum finds the same winner in any order. 0 is no candidate.
using Bid = unsigned long long;

__device__ Bid BidOf(float value, uint32_t position) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // -0 ties with 0.
  const uint32_t ordered = bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
  return Bid{ordered} << 32 | ~position;
}

struct MaxSegment {
  int64_t blocks() const { return DivideUp(rows * weights.cols, kBlockThreads); }

  Bags bags;
  ConstMatrixView weights;
  MatrixView output;
  int32_t* argmax;
  Bid* bids;
  int64_t rows;  // A launch has a thread for each column of this many.
};

// A thread takes one column of a few consecutive ids, and bids once for each bag among them.
__global__ void BidKernel(SegmentList<MaxSegment> list) {
  const auto [segment, block] = list.FindShared();
  const int64_t dim = segment.weights.cols;
  const int64_t index = int64_t{block} * kBlockThreads + threadIdx.x;
  if (index >= segment.rows * dim) return;
  const int64_t column = index % dim;
  const auto begin = static_cast<uint32_t>(index / dim * kIdsPerThread);
  const uint32_t end = min(begin + kIdsPerThread, segment.bags.id_count);
  for (uint32_t position = begin; position < end;) {
    const uint32_t bag = segment.bags.BagOf(position);
    const uint32_t stop = min(end, segment.bags.Begin(bag + 1));
    Bid best = 0;
#pragma unroll 4
    for (; position < stop; ++position) {
      const uint32_t id = segment.bags.Id(position);
      const float value = LoadElement(segment.weights.Row(id), segment.weights.dtype, column);
      if (id != segment.bags.padding) best = max(best, BidOf(value, position));
    }
    if (best != 0) atomicMax(segment.bids + bag * dim + column, best);
  }
}

// A thread writes one output element.
__global__ void WriteWinnersKernel(SegmentList<MaxSegment> list) {
  const auto [segment, block] = list.FindShared();
  const int64_t dim = segment.weights.cols;
  const int64_t index = int64_t{block} * kBlockThreads + threadIdx.x;
  if (index >= segment.rows * dim) return;
  const auto winner = static_cast<int32_t>(~static_cast<uint32_t>(segment.bids[index]));
  const float value = winner < 0 ? 0
                                 : LoadElement(segment.weights.Row(segment.bags.Id(winner)),
                                               segment.weights.dtype, index % dim);
  StoreElement(segment.output.Row(index / dim), segment.output.dtype, index % dim, value);
  if (segment.argmax != nullptr) segment.argmax[index] = winner;
}

}  // namespace

absl::Status PoolByMax(std::span<const FeatureLookup> lookups, Queue& queue) {
  if (lookups.empty()) return absl::OkStatus();
  size_t bytes = 0;
  for (const FeatureLookup& lookup : lookups) {
    bytes += lookup.feature.outputs() * lookup.output.cols * sizeof(Bid);
  }
  ES_ASSIGN_OR_RETURN(std::byte * scratch, queue.scratch().Reserve(bytes));
  ES_RETURN_IF_ERROR(
      ToStatus(cudaMemsetAsync(scratch, 0, bytes, queue.stream()), "pooling by max"));

  std::vector<MaxSegment> segments;
  auto* bids = reinterpret_cast<Bid*>(scratch);
  for (const auto& [feature, table, output] : lookups) {
    segments.push_back({Bags(feature, table), table.weights, output, feature.argmax, bids,
                        DivideUp(feature.ids.size(), kIdsPerThread)});
    bids += feature.outputs() * output.cols;
  }
  ES_RETURN_IF_ERROR(LaunchSegments(BidKernel, segments, "pooling by max", queue));
  for (MaxSegment& segment : segments) segment.rows = segment.bags.count;
  return LaunchSegments(WriteWinnersKernel, segments, "pooling by max", queue);
}

}  // namespace embedshard::kernels::cuda
