// The last level of a run sum.
#pragma once

#include <cstdint>

#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sums/row_group.cuh"
#include "kernels/cuda/sums/run_sum_segment.cuh"

namespace embedshard::kernels::cuda {

inline constexpr int kJoinThreads = 1024;
static_assert(kJoinThreads * kQuad >= kMaxDim, "a block must hold a whole row");

// Kahan's sum, whose error does not grow with the length of a run.
struct CompensatedSum {
  __device__ void Add(const Quad& quad) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const float corrected = quad[i] - error[i];
      const float next = total[i] + corrected;
      error[i] = isfinite(next) ? (next - total[i]) - corrected : 0;
      total[i] = next;
    }
  }

  Quad total{};
  Quad error{};
};

// A group takes the run that leaves one tile, if any does, and a thread one quad of it. A group
// sums a run of a few tiles alone; the whole block sums a longer one.
template <typename Segment>
__global__ void __launch_bounds__(kJoinThreads) JoinTilesKernel(SegmentList<Segment> list) {
  constexpr uint32_t kInFlight = 8;
  constexpr uint32_t kFewTiles = 3 * kInFlight;
  __shared__ Quad shares[kJoinThreads];
  __shared__ uint32_t long_runs[kJoinThreads / kFewTiles + 1];
  __shared__ int long_run_count;
  if (threadIdx.x == 0) long_run_count = 0;

  const auto [segment, block] = list.FindShared();
  const RowGroup group = RowGroup::InStep(segment.join_lane_bits);
  const Place place = group.PlaceIn(segment.dim);
  const uint32_t groups = kJoinThreads >> segment.join_lane_bits;
  const uint32_t quad = min(place.lane, segment.quads() - 1);
  AwaitPreviousKernel();

  const auto head_of = [&](uint32_t tile) {
    return tile < segment.tiles ? __ldcg(&segment.edges[tile].head) : kNoRow;
  };
  const auto load = [&](const Quad* row) {
    const float4 v = __ldcg(reinterpret_cast<const float4*>(row + quad));
    return Quad{{v.x, v.y, v.z, v.w}};
  };
  // Adds the heads of up to kInFlight tiles: first, first + stride, ..., as far as before `last`.
  const auto add_heads = [&](CompensatedSum& sum, uint32_t first, uint32_t last, uint32_t stride) {
    Quad loaded[kInFlight] = {};
#pragma unroll
    for (uint32_t n = 0; n < kInFlight; ++n) {
      if (first + n * stride < last) loaded[n] = load(segment.Head(first + n * stride));
    }
#pragma unroll
    for (uint32_t half = kInFlight / 2; half > 0; half /= 2) {
#pragma unroll
      for (uint32_t n = 0; n < half; ++n) loaded[n] = loaded[n] + loaded[n + half];
    }
    sum.Add(loaded[0]);
  };
  const auto finish = [&](uint32_t key, const Quad& sum, bool active) {
    const auto fetched = segment.sink.template Fetch<GeneralPath<1>>(key, place.If(active));
    const Quad sums[] = {place.Has(0) ? sum : Quad{}};
    segment.sink.template Finish<GeneralPath<1>>(key, fetched, sums, place.If(active), group);
  };

  // Phase 1: short runs.
  const uint32_t tile = block * groups + group.index();
  const uint32_t key = tile < segment.tiles ? __ldcg(&segment.edges[tile].tail) : kNoRow;
  const bool short_run = head_of(tile + 1 + kFewTiles) != key && key != kNoRow;
  if (key != kNoRow && !short_run && place.lane == 0)
    long_runs[atomicAdd(&long_run_count, 1)] = tile;
  CompensatedSum sum;
  if (short_run) {
    segment.sink.Prefetch(key, place);
    sum.total = load(segment.Tail(tile));
    for (uint32_t first = tile + 1, found = kInFlight; found == kInFlight; first += found) {
      found = 0;
#pragma unroll
      for (uint32_t n = 0; n < kInFlight; ++n) found += head_of(first + n) == key;
      add_heads(sum, first, first + found, 1);
    }
  }
  if (__syncthreads_or(short_run)) finish(key, sum.total, short_run);

  // Phase 2: long runs. The groups share the tiles out, and a tree joins their sums.
  for (int run = 0; run < long_run_count; ++run) {
    const uint32_t origin = long_runs[run];
    const uint32_t long_key = __ldcg(&segment.edges[origin].tail);
    CompensatedSum share;
    if (group.index() == 0) {
      segment.sink.Prefetch(long_key, place);
      share.total = load(segment.Tail(origin));
    }
    uint32_t last = origin + 1;
    for (int found = kJoinThreads; found == kJoinThreads; last += found) {
      found = __syncthreads_count(head_of(last + threadIdx.x) == long_key);
    }
    for (uint32_t first = origin + 1 + group.index(); first < last; first += kInFlight * groups) {
      add_heads(share, first, last, groups);
    }
    for (uint32_t half = kJoinThreads / 2; half >= place.lanes; half /= 2) {
      if (threadIdx.x >= half && threadIdx.x < 2 * half) shares[threadIdx.x] = share.total;
      __syncthreads();
      if (threadIdx.x < half) share.total = share.total + shares[threadIdx.x + half];
    }
    if (threadIdx.x < kWarpSize || place.lanes > kWarpSize) {
      finish(long_key, share.total, group.index() == 0);
    }
  }
}

}  // namespace embedshard::kernels::cuda
