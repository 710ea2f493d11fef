// Sorts lists that fit shared memory in one launch, in which no block waits for another.
#pragma once

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "kernels/cuda/sort/sort_list.h"
#include "kernels/cuda/sort/tile_ranker.cuh"

namespace embedshard::kernels::cuda {

inline constexpr int kShortListThreads = 512;
inline constexpr int kShortListItems = 24;
using ShortListRanker = TileRanker<kShortListThreads, kShortListItems>;

struct ShortListSegment {
  int64_t blocks() const { return DivideUp(list.keys, range); }

  SortList list;
  uint32_t range;  // The keys that a block takes.
  uint32_t range_bits;
  Digit digit;
};

// Each of a list's blocks reads all of it, and sorts the pairs in its own range of keys. The number
// of smaller keys says where those belong.
static __global__ void __launch_bounds__(kShortListThreads)
    SortShortListsKernel(SegmentList<ShortListSegment> segments) {
  constexpr int kWarps = kShortListThreads / kWarpSize;
  extern __shared__ uint4 shared[];
  __shared__ uint32_t warp_counts[kWarps];
  auto* const pairs = reinterpret_cast<uint2*>(shared);
  const auto found = segments.Find();
  const ShortListSegment segment = found.segment;
  const SortList& list = segment.list;
  const uint32_t lowest = found.block * segment.range;
  const uint32_t range = min(segment.range, list.keys - lowest);
  const uint32_t lane = threadIdx.x % kWarpSize;
  AwaitPreviousKernel();

  // Phase 1: count the block's own pairs in the low half of a word, and smaller ones in the high.
  uint32_t keys[kShortListItems];
  uint32_t values[kShortListItems];
  const ShortListRanker whole(list.count);
  whole.ForEach([&](int k, uint32_t i) {
    keys[k] = i < list.count ? list.from.Key(i) : ShortListRanker::kFiller;
    values[k] = list.from.Value(min(i, list.count - 1));
  });
  uint32_t counts = 0;
  whole.ForEach(
      [&](int k, uint32_t) { counts += keys[k] < lowest ? 1U << 16 : keys[k] - lowest < range; });
  counts = SumUpToLane(counts);
  if (lane == kWarpSize - 1) warp_counts[threadIdx.x / kWarpSize] = counts;
  __syncthreads();
  const uint32_t of_warp = lane < kWarps ? warp_counts[lane] : 0;
  counts = SumUpToLane(of_warp);
  uint32_t next = __shfl_sync(kWholeWarp, counts - of_warp, threadIdx.x / kWarpSize) & 0xFFFFU;
  counts = __shfl_sync(kWholeWarp, counts, kWarps - 1);
  const uint32_t count = counts & 0xFFFFU;

  // Phase 2: gather them, in their order.
  whole.ForEach([&](int k, uint32_t) {
    const bool own = keys[k] - lowest < range;
    const uint32_t lanes = __ballot_sync(kWholeWarp, own);
    if (own) pairs[next + __popc(lanes & ((1U << lane) - 1))] = {keys[k] - lowest, values[k]};
    next += __popc(lanes);
  });
  __syncthreads();

  // Phase 3: a pass for each digit.
  const ShortListRanker ranker(count);
  for (Digit digit = segment.digit; digit.shift < segment.range_bits; digit = digit.Next()) {
    ranker.ForEach([&](int k, uint32_t i) {
      const uint2 pair = i < count ? pairs[i] : uint2{ShortListRanker::kFiller, 0};
      keys[k] = pair.x;
      values[k] = pair.y;
    });
    __syncthreads();
    uint32_t ranks[kShortListItems];
    ranker.Rank(keys, digit, shared, ranks);
    ranker.ForEach([&](int k, uint32_t) { pairs[ranks[k]] = {keys[k], values[k]}; });
    __syncthreads();
  }
  for (uint32_t i = threadIdx.x; i < count; i += kShortListThreads) {
    const uint2 pair = pairs[i];
    list.to[(counts >> 16) + i] = {pair.x + lowest, pair.y};
  }
}

inline bool AreShort(std::span<const SortList> lists, const Queue& queue) {
  return std::ranges::all_of(lists, [&](const SortList& list) {
    return list.count <= ShortListRanker::kCapacity &&
           ShortListRanker::SharedBytes(list.count, 0) <= queue.most_shared_bytes();
  });
}

inline absl::Status SortShortLists(std::span<const SortList> lists, Queue& queue) {
  // Blocks that share a list each read all of it, so they pay only while the GPU has room for them.
  constexpr int64_t kFewestPairsPerBlock = 256;
  const int64_t room = std::max<int64_t>(queue.multiprocessors() / std::ssize(lists), 1);
  const bool wide_digits = ShortListRanker::SharedBytes(0, kMostBins) <= queue.most_shared_bytes();
  std::vector<ShortListSegment> segments;
  segments.reserve(lists.size());
  size_t bytes = 0;
  for (const SortList& list : lists) {
    const int64_t blocks = std::min(room, DivideUp(list.count, kFewestPairsPerBlock));
    const auto range = static_cast<uint32_t>(DivideUp(list.keys, blocks));
    const auto range_bits = static_cast<uint32_t>(std::bit_width(range - 1));
    const Digit digit = Digit::First(range_bits, kMostDigitBits - (wide_digits ? 0 : 1));
    segments.push_back({list, range, range_bits, digit});
    bytes = std::max(bytes, ShortListRanker::SharedBytes(list.count, digit.bins()));
  }
  ES_ASSIGN_OR_RETURN(const auto uploaded, UploadSegments(segments, queue));
  ES_RETURN_IF_ERROR(queue.Send());
  return LaunchEarly(SortShortListsKernel, {uploaded.blocks, kShortListThreads, bytes},
                     "sorting ids", queue, uploaded);
}

}  // namespace embedshard::kernels::cuda
