// Sizes and launches a run sum.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sums/join_tiles.cuh"
#include "kernels/cuda/sums/run_sum_segment.cuh"
#include "kernels/cuda/sums/sum_tiles.cuh"

namespace embedshard::kernels::cuda {

// The order of a sum follows from the size of its tiles. So that depends on the segment alone, and
// not on the other tables of the shard, or on its GPU.
template <typename Segment>
int64_t TileSizeOf(const Segment& segment) {
  constexpr int64_t kLargestArea = 65536;  // Terms times columns.
  constexpr int64_t kSmallTile = 128;
  constexpr int64_t kFewestSteps = 2;
  constexpr double kManyWaves = 4;
  constexpr int kMultiprocessors = 132;  // As an H100 has.
  // A segment that cannot fill the GPU mostly comes with others, so it is cut only this finely.
  constexpr int64_t kEnoughTiles = 48;
  constexpr int64_t kAmpleTile = 512;
  const int64_t groups = kBlockThreads >> segment.sum_lane_bits;
  const int64_t largest = std::clamp<int64_t>(kLargestArea >> std::bit_width(segment.dim - 1),
                                              kSmallTile, kLargestTile);
  // A few waves of blocks take smaller tiles, so that the last wave is full too.
  const int blocks = kMultiprocessors * (segment.sink.quads_per_thread() == kManyQuads ? 3 : 4);
  const double waves = static_cast<double>(segment.terms) / largest / blocks;
  const double share = waves > kManyWaves ? 1 : waves / std::ceil(waves);
  const double size =
      std::max<double>(share * largest, std::min(segment.terms / kEnoughTiles, kAmpleTile));
  return std::min(std::max<int64_t>(std::ceil(size / groups), kFewestSteps) * groups, largest);
}

// Cuts each segment into tiles, and gives it room for their partial sums in the queue's scratch.
// Returns the terms in the largest tile.
template <typename Segment>
absl::StatusOr<int64_t> CutIntoTiles(std::span<Segment> segments, Queue& queue) {
  Layout layout;
  std::vector<std::pair<Layout::Array<TileEdges>, Layout::Array<Quad>>> arrays;
  arrays.reserve(segments.size());
  int64_t largest_tile = 0;
  for (Segment& segment : segments) {
    const int quads = segment.sink.quads_per_thread();
    segment.sum_lane_bits = LaneBits(DivideUp(segment.quads(), quads), kBlockThreads);
    segment.join_lane_bits = LaneBits(segment.quads(), kJoinThreads);
    const int64_t size = TileSizeOf(segment);
    segment.tile_size = static_cast<uint32_t>(size);
    segment.tiles = static_cast<uint32_t>(DivideUp(segment.terms, size));
    largest_tile = std::max(largest_tile, size);
    arrays.emplace_back(layout.Add<TileEdges>(segment.tiles),
                        layout.Add<Quad>(size_t{segment.tiles} * 2 * segment.quads()));
  }
  ES_ASSIGN_OR_RETURN(std::byte * scratch, queue.scratch().Reserve(layout.bytes()));
  for (size_t i = 0; i < segments.size(); ++i) {
    segments[i].edges = arrays[i].first.In(scratch);
    segments[i].partials = arrays[i].second.In(scratch);
  }
  return largest_tile;
}

// Enqueues the segments, each with at least one term: a launch for each of `Paths` that is the
// first to fit some of them, and then the join. It takes the queue's scratch, and has all the
// memory it needs before it launches anything.
template <typename... Paths, typename Segment>
absl::Status RunSum(const Draft<Segment>& draft, Queue& queue) {
  const std::span<Segment> segments = draft.values();
  if (segments.empty()) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(const int64_t largest_tile, CutIntoTiles(segments, queue));

  const auto path_of = [](const Segment& segment) {
    size_t path = 0;
    static_cast<void>(((Paths::Fits(segment) || (++path, false)) || ...));
    return path;
  };
  std::array<bool, sizeof...(Paths)> used{};
  std::vector<size_t> paths;
  paths.reserve(segments.size());
  for (const Segment& segment : segments) used.at(paths.emplace_back(path_of(segment))) = true;

  const auto join_blocks = [](const Segment& segment) {
    return DivideUp(segment.tiles - 1, kJoinThreads >> segment.join_lane_bits);
  };
  const Segment* const uploaded = draft.on_device();
  std::array<SegmentList<Segment>, sizeof...(Paths)> lists;
  for (size_t path = 0; path < lists.size(); ++path) {
    if (!used[path]) continue;
    const auto blocks = [&](const Segment& segment) {
      return paths[&segment - segments.data()] == path ? segment.tiles : 0;
    };
    ES_ASSIGN_OR_RETURN(lists[path], UploadBlocks(segments, uploaded, blocks, queue));
  }
  ES_ASSIGN_OR_RETURN(const auto join, UploadBlocks(segments, uploaded, join_blocks, queue));
  ES_RETURN_IF_ERROR(queue.Send());

  // Rows change from the first launch on, so no failure may pass for a harmless one. That launch
  // waits for the kernels that have written the sum's input.
  bool begun = false;
  const auto launch = [&](auto kernel, const SegmentList<Segment>& list, unsigned threads,
                          size_t shared) {
    const absl::Status status =
        LaunchEarly(kernel, {list.blocks, threads, shared, begun}, "summing rows", queue, list);
    begun |= list.blocks > 0;
    return status.ok() ? status : absl::InternalError(status.message());
  };
  const std::array shared{TileTasks<Paths::kQuads>::Bytes(largest_tile)...};
  const std::array kernels{SumTilesKernel<Paths, Segment>...};
  for (size_t path = 0; path < lists.size(); ++path) {
    ES_RETURN_IF_ERROR(launch(kernels[path], lists[path], kBlockThreads, shared[path]));
  }
  return launch(JoinTilesKernel<Segment>, join, kJoinThreads, 0);
}

}  // namespace embedshard::kernels::cuda
