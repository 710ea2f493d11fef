// A run sum adds rows up by key, given a list of terms in key order. The backward pass is one (the
// keys are table rows and the terms gradients), and so is a lookup (the keys are bags).
//
// Work is dealt out by position, not by key, so it is even however long the runs of equal keys are.
// A run is summed in up to three levels, each in a fixed order: a group of threads sums its slice
// of a tile and the block joins its slices (sum_tiles.cuh), and then a second kernel joins the
// tiles (join_tiles.cuh).
//
// A Source has:  Term Resolve(position); uint32_t Key(position);
//                void Load<Path>(position, row, place, quads);
//                bool IsPlain(dtype), on the host.
// A Sink has:    bool Wants(key); void Count(runs); bool IsPlain(dtype), on the host;
//                void Prefetch(key, place), which may bring what Fetch needs into the cache;
//                Fetched<N> Fetch<Path, N>(key, place), which starts the loads that Finish needs;
//                void Finish<Path>(key, fetched, sums, place, group), which whole warps call.
//                A group with nothing to fetch or finish passes a place with no columns.
#pragma once

#include <cstdint>

#include "kernels/cuda/sums/bags.cuh"
#include "kernels/cuda/sums/quad.cuh"

namespace embedshard::kernels::cuda {

// The general path decides at run time how rows lie and what to do with them. A plain path is
// compiled for one type of aligned terms and one of sums. All paths give the same bits.
struct GeneralPath {
  static constexpr bool kPlain = false;
  __device__ static const RowFormat& Terms(const RowFormat& format) { return format; }
  __device__ static const RowFormat& Sums(const RowFormat& format) { return format; }
};

template <DType kTerms, DType kSums>
struct PlainPath {
  static constexpr bool kPlain = true;
  __device__ static RowFormat Terms(const RowFormat& /*format*/) { return {1, kTerms, true}; }
  __device__ static RowFormat Sums(const RowFormat& /*format*/) { return {1, kSums, true}; }

  template <typename Segment>
  static bool Fits(const Segment& segment) {
    return segment.source.IsPlain(kTerms) && segment.sink.IsPlain(kSums);
  }
};

struct alignas(16) Term {
  const void* row;
  float factor;
  uint32_t key;
};

// The runs that cross a tile's edges, or kNoRow.
struct alignas(8) TileEdges {
  uint32_t head;  // Began in an earlier tile.
  uint32_t tail;  // Begins in this tile and goes on.
};

template <typename Source, typename Sink>
struct RunSumSegment {
  Source source;
  Sink sink;
  uint32_t terms = 0;
  uint32_t dim = 0;

  // RunSum fills in the rest.
  int32_t sum_lane_bits = 0;
  int32_t join_lane_bits = 0;
  uint32_t slice = 0;  // Terms for each group.
  uint32_t tiles = 0;
  TileEdges* edges = nullptr;
  Quad* partials = nullptr;  // Each tile's share of its head run and of its tail run.

  __host__ __device__ uint32_t quads() const { return (dim + kQuad - 1) / kQuad; }
  __device__ Quad* Head(uint32_t tile) const { return partials + uint64_t{tile} * (2 * quads()); }
  __device__ Quad* Tail(uint32_t tile) const { return Head(tile) + quads(); }
};

}  // namespace embedshard::kernels::cuda
