// The first two levels of a run sum.
#pragma once

#include <cstdint>

#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sums/row_group.cuh"
#include "kernels/cuda/sums/run_sum_segment.cuh"

namespace embedshard::kernels::cuda {

// Quads of a row in each thread. More of them put more rows in a warp, which then share the
// instructions that address, reduce and step a row; they also cost registers, and so occupancy.
inline constexpr int kSumQuads = 4;
static_assert(kBlockThreads * kSumQuads * kQuad >= kMaxDim, "a block must hold a whole row");

// A block takes a tile, a group one slice of it, and a thread kSumQuads quads of each row.
// Dynamic shared memory: the tile's terms and one on either side.
template <typename Path, typename Segment>
__global__ void __launch_bounds__(kBlockThreads, Path::kPlain ? 3 : 2)
    SumTilesKernel(SegmentList<Segment> list) {
  extern __shared__ Term staged[];
  __shared__ Quad heads[kSumQuads][kBlockThreads];
  Term* const terms = staged + 1;

  const auto [segment, tile] = list.FindShared();
  const RowGroup group = RowGroup::Independent(segment.sum_lane_bits);
  const Place place = group.PlaceIn(segment.dim);
  const uint32_t slice = segment.slice;
  const uint32_t groups = kBlockThreads >> segment.sum_lane_bits;
  const uint32_t size = slice * groups;
  const uint32_t start = tile * size;
  AwaitPreviousKernel();

  // Phase 1: find each term's row and factor. Past the end, the last term stands in under no key.
#pragma unroll 2
  for (uint32_t i = threadIdx.x; i < size; i += kBlockThreads) {
    Term term = segment.source.Resolve(min(start + i, segment.terms - 1));
    if (start + i >= segment.terms) term.key = kNoRow;
    terms[i] = term;
  }
  if (threadIdx.x >= kBlockThreads - 2) {
    const int i = threadIdx.x % 2 == 0 ? -1 : static_cast<int>(size);
    terms[i].key = start + i < segment.terms ? segment.source.Key(start + i) : kNoRow;
  }
  __syncthreads();

  // Phase 2: each group sums its slice and finishes the runs that lie inside it. Its share of a run
  // that began earlier goes to `heads`.
  const Term* const begin = terms + group.index() * slice;
  const Term* const end = begin + slice;
  bool in_head = begin[-1].key == begin->key;
  Quad sums[kSumQuads] = {};
  const auto keep_head = [&] {
#pragma unroll
    for (int q = 0; q < kSumQuads; ++q) heads[q][threadIdx.x] = sums[q];
  };
  const auto load = [&](const Term* at, Quad(&quads)[kSumQuads]) {
    const uint32_t position = min(start + static_cast<uint32_t>(at - terms), segment.terms - 1);
    segment.source.template Load<Path>(position, at->row, place, quads);
  };
  const auto add = [&](const Term* at, const Quad(&quads)[kSumQuads]) {
#pragma unroll
    for (int q = 0; q < kSumQuads; ++q) sums[q] = MultiplyAdd(at->factor, quads[q], sums[q]);
  };
#pragma unroll 1
  for (const Term* at = begin; at != end; ++at) {
    const Term term = *at;
    const bool ends = term.key != at[1].key;
    const auto add_term = [&] {
      Quad quads[kSumQuads];
      load(at, quads);
      add(at, quads);
    };
    if (!__any_sync(kWholeWarp, ends)) {
      // Within long runs no weights are wanted, so their registers can hold a second term.
      if (Path::kPlain && at + 1 != end && __all_sync(kWholeWarp, term.key == at[2].key)) {
        Quad quads[2][kSumQuads];
        load(at, quads[0]);
        load(at + 1, quads[1]);
        add(at, quads[0]);
        add(++at, quads[1]);
      } else {
        add_term();
      }
      continue;
    }
    const Place finishing = place.If(ends && !in_head && segment.sink.Wants(term.key));
    const auto fetched = segment.sink.template Fetch<Path, kSumQuads>(term.key, finishing);
    add_term();
    if (ends && in_head) keep_head();
    segment.sink.template Finish<Path>(term.key, fetched, sums, finishing, group);
    if (ends) {
      in_head = false;
#pragma unroll
      for (Quad& sum : sums) sum = {};
    }
  }
  if (in_head) keep_head();

  // The barrier before phase 3 also counts the runs that end in this tile.
  int runs = 0;
#pragma unroll 1
  for (uint32_t base = 0; base < size; base += kBlockThreads) {
    const Term* const at = terms + base + threadIdx.x;
    runs += __syncthreads_count(at < terms + size && at->key != at[1].key &&
                                segment.sink.Wants(at->key));
  }
  if (threadIdx.x == 0) segment.sink.Count(runs);

  // Phase 3: the heads of a run that spans groups are joined in a binary indexed tree. Afterwards
  // the head of group g holds its run's shares from as many groups as g's lowest set bit says.
  const auto head_key = [&](uint32_t g) { return g < groups ? terms[g * slice].key : kNoRow; };
  const auto add_head = [&](Quad(&to)[kSumQuads], uint32_t g) {
#pragma unroll
    for (int q = 0; q < kSumQuads; ++q) to[q] = to[q] + heads[q][g * place.lanes + place.lane];
  };
#pragma unroll 1
  for (uint32_t distance = 1; distance < groups; distance *= 2) {
    const bool joins = in_head && begin->key != kNoRow &&
                       (group.index() & (2 * distance - 1)) == 0 &&
                       head_key(group.index() + distance) == begin->key;
    if (joins) {
      add_head(sums, group.index() + distance);
      keep_head();
    }
    if (!__syncthreads_or(joins)) break;
  }

  // Phase 4: the group in which a run begins adds those heads, and finishes the run if it can.
  const uint32_t key = end[-1].key;
  const bool owner = !in_head && key != kNoRow && key == end->key && segment.sink.Wants(key);
  const bool crosses = key == terms[size].key;
  const Place finishing = place.If(owner && !crosses);
  const auto fetched = segment.sink.template Fetch<Path, kSumQuads>(key, finishing);
#pragma unroll 1
  for (uint32_t g = group.index() + 1; owner && head_key(g) == key; g += g & -g) add_head(sums, g);
  if (__any_sync(kWholeWarp, owner && !crosses)) {
    segment.sink.template Finish<Path>(key, fetched, sums, finishing, group);
  }

  const uint32_t head = terms[-1].key == terms[0].key ? terms[0].key : kNoRow;
#pragma unroll
  for (int q = 0; q < kSumQuads; ++q) {
    if (!place.Has(q)) break;
    if (owner && crosses) segment.Tail(tile)[place.Index(q)] = sums[q];
    if (group.index() == 0 && head != kNoRow)
      segment.Head(tile)[place.Index(q)] = heads[q][place.lane];
  }
  if (threadIdx.x == kBlockThreads - 1) {
    segment.edges[tile] = {head, crosses && key != head && segment.sink.Wants(key) ? key : kNoRow};
  }
}

}  // namespace embedshard::kernels::cuda
