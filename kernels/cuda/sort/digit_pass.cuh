// One pass of a radix sort over lists of any length. Each list is cut into chunks, and three
// kernels count each chunk's digits, add the counts up, and move the pairs.
#pragma once

#include <cstdint>

#include "kernels/cuda/sort/sort_list.h"
#include "kernels/cuda/sort/tile_ranker.cuh"

namespace embedshard::kernels::cuda {

struct PassSegment {
  int64_t blocks() const { return chunks; }

  // A count for each bin. The row after the last chunk's holds the totals.
  __device__ uint32_t* CountsOf(uint32_t chunk) const {
    return counts + uint64_t{chunk} * digit.bins();
  }

  PairSource from;
  uint2* to;
  uint32_t* counts;
  Digit digit;
  uint32_t count;
  uint32_t chunks;
  uint32_t chunk_size;  // This and the next are multiples of kTileGrain.
  uint32_t tile_size;
};

inline constexpr int kCountThreads = 512;

// A block takes a chunk.
static __global__ void __launch_bounds__(kCountThreads)
    CountDigitsKernel(SegmentList<PassSegment> segments) {
  constexpr int kInFlight = 8;
  __shared__ uint32_t counts[kMostBins];
  const auto found = segments.Find();
  const PassSegment segment = found.segment;
  const uint32_t bins = segment.digit.bins();
  const uint32_t begin = found.block * segment.chunk_size;
  const uint32_t end = min(begin + segment.chunk_size, segment.count);
  for (uint32_t bin = threadIdx.x; bin < bins; bin += kCountThreads) counts[bin] = 0;
  __syncthreads();
  AwaitPreviousKernel();

  for (uint32_t i = begin + threadIdx.x; i < end; i += kInFlight * kCountThreads) {
    uint32_t keys[kInFlight] = {};
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (i + n * kCountThreads < end) keys[n] = segment.from.Key(i + n * kCountThreads);
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (i + n * kCountThreads < end) atomicAdd(counts + segment.digit.Of(keys[n]), 1);
    }
  }
  __syncthreads();
  for (uint32_t bin = threadIdx.x; bin < bins; bin += kCountThreads) {
    segment.CountsOf(found.block)[bin] = counts[bin];
  }
}

inline constexpr int kScanBins = 1 << kFewestDigitBits;

// Replaces each count by the sum of that bin's counts in earlier chunks. A block takes kScanBins
// bins, and a thread four of them in a few consecutive chunks.
static __global__ void __launch_bounds__(kBlockThreads)
    ScanChunksKernel(SegmentList<PassSegment> segments) {
  constexpr int kLanes = kScanBins / 4;
  constexpr int kGroups = kBlockThreads / kLanes;
  __shared__ uint4 sums[kGroups][kLanes];
  const auto found = segments.Find();
  const PassSegment segment = found.segment;
  const uint32_t lane = threadIdx.x % kLanes;
  const uint32_t group = threadIdx.x / kLanes;
  const uint32_t share = (segment.chunks + kGroups - 1) / kGroups;
  const uint32_t begin = group * share;
  const uint32_t end = min(begin + share, segment.chunks);
  const auto at = [&](uint32_t chunk) {
    return reinterpret_cast<uint4*>(segment.CountsOf(chunk)) + found.block * kLanes + lane;
  };
  uint4 sum{};
  const auto add = [&](uint4 v) { sum = {sum.x + v.x, sum.y + v.y, sum.z + v.z, sum.w + v.w}; };
  // A store to one chunk must not hold up the load from the next, so loads come in batches.
  const auto for_each_chunk = [&](auto f) {
    constexpr int kInFlight = 5;
    for (uint32_t chunk = begin; chunk < end; chunk += kInFlight) {
      uint4 counts[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) counts[n] = __ldcg(at(min(chunk + n, end - 1)));
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        if (chunk + n < end) f(chunk + n, counts[n]);
      }
    }
  };
  AwaitPreviousKernel();

  for_each_chunk([&](uint32_t, uint4 counts) { add(counts); });
  sums[group][lane] = sum;
  __syncthreads();
  sum = {};
#pragma unroll 4
  for (uint32_t earlier = 0; earlier < group; ++earlier) add(sums[earlier][lane]);
  for_each_chunk([&](uint32_t chunk, uint4 counts) {
    *at(chunk) = sum;
    add(counts);
  });
  if (group == kGroups - 1) *at(segment.chunks) = sum;
}

inline constexpr int kMoveItems = 16;

// A block takes a chunk, a tile at a time. It orders the tile in shared memory, so that the pairs
// of one bin are written together.
template <int kThreads>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    MovePairsKernel(SegmentList<PassSegment> segments) {
  using Ranker = TileRanker<kThreads, kMoveItems>;
  constexpr int kBins = Ranker::kBinsPerThread;
  extern __shared__ uint4 shared[];
  // For each bin: what to add to a rank in the tile to get a place in the list.
  __shared__ alignas(16) uint32_t offsets[kMostBins];
  auto* const pairs = reinterpret_cast<uint2*>(shared);
  const auto found = segments.FindShared();
  const PassSegment& segment = found.segment;
  const Digit digit = segment.digit;
  const uint32_t begin = found.block * segment.chunk_size;
  const uint32_t end = min(begin + segment.chunk_size, segment.count);
  const bool has_bins = Ranker::FirstBin() < digit.bins();
  uint32_t* const own_offsets = offsets + Ranker::FirstBin();

  for (uint32_t first = begin; first < end; first += segment.tile_size) {
    // Phase 1: order the tile. The pairs were complete before the scan began, so the first tile
    // need not wait for it.
    const uint32_t count = min(segment.tile_size, end - first);
    const Ranker ranker(count);
    const PairSource from = segment.from;
    uint32_t keys[kMoveItems];
    uint32_t ranks[kMoveItems];
    ranker.ForEach(
        [&](int k, uint32_t i) { keys[k] = i < count ? from.Key(first + i) : Ranker::kFiller; });
    const typename Ranker::Extents extents = ranker.Rank(keys, digit, shared, ranks);
    ranker.ForEach([&](int k, uint32_t) { pairs[ranks[k]].x = keys[k]; });
    ranker.ForEach([&](int k, uint32_t i) { keys[k] = from.Value(first + min(i, count - 1)); });
    ranker.ForEach([&](int k, uint32_t) { pairs[ranks[k]].y = keys[k]; });

    // Phase 2: find where the chunk's share of each bin begins.
    if (first == begin) {
      AwaitPreviousKernel();
      uint32_t totals[kBins] = {};
      uint32_t earlier[kBins] = {};
      uint32_t total = 0;
#pragma unroll
      for (int i = 0; i < kBins; ++i) {
        if (!has_bins) break;
        totals[i] = __ldcg(segment.CountsOf(segment.chunks) + Ranker::FirstBin() + i);
        earlier[i] = __ldcg(segment.CountsOf(found.block) + Ranker::FirstBin() + i);
        total += totals[i];
      }
      uint32_t start = Ranker::SumBefore(total);
#pragma unroll
      for (int i = 0; i < kBins; ++i) {
        own_offsets[i] = start + earlier[i];
        start += totals[i];
      }
    }

    // Phase 3: write the tile out, and move each bin's offset past its pairs.
#pragma unroll
    for (int i = 0; i < kBins; ++i) own_offsets[i] -= extents.starts[i];
    __syncthreads();
    uint2* const to = segment.to;
#pragma unroll 4
    for (uint32_t rank = threadIdx.x; rank < count; rank += kThreads) {
      const uint2 pair = pairs[rank];
      to[offsets[digit.Of(pair.x)] + rank] = pair;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kBins; ++i) own_offsets[i] += extents.starts[i] + extents.sizes[i];
  }
}

}  // namespace embedshard::kernels::cuda
