// A run sum adds rows up by key, given a list of terms in key order. The backward pass is one (the
// keys are table rows and the terms gradients), and so is a lookup (the keys are bags).
//
// Work is dealt out by position, not by key, so it is even however long the runs of equal keys are.
// A run is summed in up to three levels, each in a fixed order: a group of threads sums a piece of
// it and the block joins the pieces in its tile (sum_tiles.cuh), and then a second kernel joins the
// tiles (join_tiles.cuh).
//
// A Source has:  Entry At(position); uint32_t KeyOf(run); Term Resolve(entry);
//                uint32_t RunBefore(position, entry), which is entry.run if the entry before has
//                it; void Load<Path>(term, place, packed), in the format of Path::Loaded; bool
//                Fits(format), on the host.
// A Sink has:    bool Wants(key); void Count(runs);
//                bool Fits(format, column_state) and int quads_per_thread(), on the host;
//                void Prefetch(key, place), which may bring what Fetch needs into the cache;
//                Fetch<Path>(key, place), which starts the loads that Finish needs;
//                void Finish<Path>(key, fetched, sums, place, group), which whole warps call.
//                A group with nothing to fetch or finish passes a place with no columns.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sums/bags.cuh"
#include "kernels/cuda/sums/quad.cuh"

namespace embedshard::kernels::cuda {

// A path is one compiled form of the kernel. A thread holds kQuads quads of a row: more of them put
// more rows in a warp, which then share the instructions that address, reduce and step a row, and
// they cost registers. The sink chooses that number, and paths that share it give the same bits.
inline constexpr int kManyQuads = 4;
inline constexpr int kFewQuads = 2;

// Decides at run time how rows lie and what to do with them.
template <int N>
struct GeneralPath {
  static constexpr bool kPlain = false;
  using Cache = Streamed;
  static constexpr bool kColumnState = true;
  static constexpr int kQuads = N;
  static constexpr int kBurst = 1;
  static constexpr int kBlocks = N == kManyQuads ? 2 : 3;
  __device__ static RowFormat Loaded() { return {}; }
  __device__ static const RowFormat& Sums(const RowFormat& format) { return format; }

  template <typename Segment>
  static bool Fits(const Segment& segment) {
    return segment.sink.quads_per_thread() == kQuads;
  }
};

// For contiguous rows of one type of terms and one of sums.
template <DType kTerms, DType kSums, int N = kManyQuads, bool kAligned = true, bool kState = false>
struct PlainPath {
  static constexpr bool kPlain = true;
  // A row that is read a column at a time comes back to each line, which must still be there.
  using Cache = std::conditional_t<kAligned, Streamed, InL2>;
  static constexpr bool kColumnState = kState;
  static constexpr int kQuads = N;
  // The terms of a long run that a thread loads at once, and the blocks on a multiprocessor.
  static constexpr int kBurst = 2;
  static constexpr int kBlocks = (N == kManyQuads && kTerms == DType::kFloat32) || kState ? 3 : 4;
  __device__ static RowFormat Loaded() { return {1, kTerms, kAligned}; }
  __device__ static RowFormat Sums(const RowFormat& /*format*/) { return {1, kSums, kAligned}; }

  template <typename Segment>
  static bool Fits(const Segment& segment) {
    return segment.sink.quads_per_thread() == kQuads &&
           segment.source.Fits({1, kTerms, kAligned}) &&
           segment.sink.Fits({1, kSums, kAligned}, kState);
  }
};

// Loads a term's row of `format` as Path::Loaded.
template <typename Path>
__device__ __forceinline__ void LoadTerm(const void* row, const RowFormat& format, Place place,
                                         Packed (&packed)[Path::kQuads]) {
  LoadRow<Reused>(row, Path::kPlain ? Path::Loaded() : format, place, packed);
  if constexpr (!Path::kPlain) {
#pragma unroll
    for (Packed& each : packed) {
      const Quad quad = Unpack(format, each);
      each = {__float_as_uint(quad[0]), __float_as_uint(quad[1]), __float_as_uint(quad[2]),
              __float_as_uint(quad[3])};
    }
  }
}

// A term as its list holds it. Equal entries stand for equal terms.
struct Entry {
  uint32_t run;
  uint32_t origin;
};

struct alignas(16) Term {
  const void* row;
  float factor;
  uint32_t origin;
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
  uint32_t tile_size = 0;
  uint32_t tiles = 0;
  TileEdges* edges = nullptr;
  Quad* partials = nullptr;  // Each tile's share of its head run and of its tail run.

  __host__ __device__ uint32_t quads() const { return (dim + kQuad - 1) / kQuad; }
  __device__ Quad* Head(uint32_t tile) const { return partials + uint64_t{tile} * (2 * quads()); }
  __device__ Quad* Tail(uint32_t tile) const { return Head(tile) + quads(); }
};

}  // namespace embedshard::kernels::cuda
