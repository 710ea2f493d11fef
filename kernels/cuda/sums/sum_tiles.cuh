// The first two levels of a run sum.
#pragma once

#include <cstdint>

#include "kernels/cuda/runtime/keep_address.cuh"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sums/row_group.cuh"
#include "kernels/cuda/sums/run_sum_segment.cuh"
#include "kernels/cuda/sums/tile_tasks.cuh"

namespace embedshard::kernels::cuda {

static_assert(kBlockThreads * kManyQuads * kQuad >= kMaxDim, "a block must hold a whole row");

// Adds kTerms terms in their order. All are loaded first.
template <typename Path, int kTerms, typename Source>
__device__ __forceinline__ void AddTerms(const Source& source, const TileTerm* terms, Place place,
                                         Quad (&sums)[Path::kQuads]) {
  Packed loaded[kTerms][Path::kQuads];
  float factors[kTerms];
#pragma unroll
  for (int n = 0; n < kTerms; ++n) {
    const Term term = terms[n].term;
    factors[n] = term.factor;
    source.template Load<Path>(term, place, loaded[n]);
  }
#pragma unroll
  for (int n = 0; n < kTerms; ++n) {
#pragma unroll
    for (int q = 0; q < Path::kQuads; ++q) {
      sums[q] = MultiplyAdd(factors[n], Unpack(Path::Loaded(), loaded[n][q]), sums[q]);
    }
  }
}

// A block takes a tile, a group one task at a time, and a thread Path::kQuads quads of each row.
// So the groups of a warp finish their rows together, and share the instructions that it takes.
template <typename Path, typename Segment>
__global__ void __launch_bounds__(kBlockThreads, Path::kBlocks)
    SumTilesKernel(SegmentList<Segment> list) {
  constexpr int kQuads = Path::kQuads;
  extern __shared__ uint4 shared[];
  auto& work = *KeepAddress(reinterpret_cast<TileTasks<kQuads>*>(shared));

  const auto found = list.FindShared();
  const Segment& segment = *KeepAddress(&found.segment);
  const uint32_t tile = found.block;
  AwaitPreviousKernel();

  // Phase 1: find the terms, and the runs among them.
  work.Make(segment, tile);

  const RowGroup group = RowGroup::Independent(segment.sum_lane_bits);
  const Place place = group.PlaceIn(segment.dim);
  const uint32_t groups = kBlockThreads >> segment.sum_lane_bits;
  using Fetched = decltype(segment.sink.template Fetch<Path>(0, place));
  const auto finishing = [&](Task task) { return place.If(task.outcome() == Outcome::kFinish); };
  const auto deliver = [&](Task task, const Fetched& fetched, const Quad(&sums)[kQuads]) {
    const Outcome outcome = task.outcome();
    if (outcome == Outcome::kSlot) {
#pragma unroll
      for (int q = 0; q < kQuads; ++q)
        work.slots[q][task.target * place.lanes + place.lane] = sums[q];
    } else if (outcome == Outcome::kHead || outcome == Outcome::kTail) {
      Quad* const partial = outcome == Outcome::kHead ? segment.Head(tile) : segment.Tail(tile);
#pragma unroll
      for (int q = 0; q < kQuads; ++q) {
        if (place.Has(q)) partial[place.Index(q)] = sums[q];
      }
    }
    if (__any_sync(kWholeWarp, outcome == Outcome::kFinish)) {
      segment.sink.template Finish<Path>(task.target, fetched, sums, finishing(task), group);
    }
  };

  // Phase 2: warps draw tasks until none is left. Groups of several warps take theirs in turn.
  const uint32_t task_count = work.heavy + work.light;
#pragma unroll 1
  for (uint32_t index = group.index(); __any_sync(kWholeWarp, index < task_count);) {
    const Task task = index < task_count ? work.At(index, segment.tile_size) : Task{};
    Quad sums[kQuads] = {};
    uint32_t at = task.begin();
#pragma unroll 1
    for (; at + 1 < task.end(); at += Path::kBurst) {
      AddTerms<Path, Path::kBurst>(segment.source, work.terms() + at, place, sums);
    }
    // A last term is loaded beside what the sink fetches.
    __syncwarp();
    const auto fetched = segment.sink.template Fetch<Path>(task.target, finishing(task));
    if (at < task.end()) AddTerms<Path, 1>(segment.source, work.terms() + at, place, sums);
    deliver(task, fetched, sums);

    if (place.lanes > kWarpSize) {
      index += groups;
    } else {
      const uint32_t lane = threadIdx.x % kWarpSize;
      if (lane == 0) index = atomicAdd(&work.next, kWarpSize >> segment.sum_lane_bits);
      index = groups + __shfl_sync(kWholeWarp, index, 0) + (lane >> segment.sum_lane_bits);
    }
  }

  // Phase 3: join the pieces of long runs, all at once. A run gets as many groups of one warp as
  // the block can spare.
  const uint32_t joins = work.join_count;
  if (joins == 0) return;
  const uint32_t spare = min(groups / joins, max(kWarpSize >> segment.sum_lane_bits, 1));
  const int share_bits = 31 - __clz(spare);
  const uint32_t member = group.index() & ((1U << share_bits) - 1);
  const uint32_t index = group.index() >> share_bits;
  const Task join = index < joins ? work.joins[index] : Task{};
  const Task task = member == 0 ? join : Task{};
  const auto fetched = segment.sink.template Fetch<Path>(task.target, finishing(task));
  __syncthreads();
  if (!__any_sync(kWholeWarp, index < joins)) return;
  Quad sums[kQuads] = {};
#pragma unroll 1
  for (uint32_t slot = join.begin() + member; slot < join.end(); slot += 1U << share_bits) {
#pragma unroll
    for (int q = 0; q < kQuads; ++q)
      sums[q] = sums[q] + work.slots[q][slot * place.lanes + place.lane];
  }
#pragma unroll 1
  for (uint32_t distance = place.lanes; distance < place.lanes << share_bits; distance *= 2) {
#pragma unroll
    for (Quad& sum : sums) {
#pragma unroll
      for (float& value : sum.values) value += __shfl_xor_sync(kWholeWarp, value, distance);
    }
  }
  deliver(task, fetched, sums);
}

}  // namespace embedshard::kernels::cuda
