// Sizes and launches a run sum.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sums/join_tiles.cuh"
#include "kernels/cuda/sums/run_sum_segment.cuh"
#include "kernels/cuda/sums/sum_tiles.cuh"

namespace embedshard::kernels::cuda {

// Cuts each segment into tiles, and gives it room for their partial sums in the queue's scratch.
// Returns the terms in the largest tile.
template <typename Segment>
absl::StatusOr<int64_t> CutIntoTiles(std::vector<Segment>& segments, Queue& queue) {
  // Long slices leave fewer partial sums; short ones fill the GPU and let its blocks end together.
  constexpr int64_t kShortestSlice = 2;
  constexpr int64_t kLongestSlice = 16;
  constexpr int64_t kThreadsWanted = 1536;  // For each multiprocessor, over the launch.
  // Wide rows leave a block few groups and narrow rows many, so these bound the slice as well.
  constexpr int64_t kSmallTile = 128;
  constexpr int64_t kLargestTile = 1024;

  int64_t steps = 0;
  for (Segment& segment : segments) {
    segment.sum_lane_bits = LaneBits(DivideUp(segment.quads(), kSumQuads), kBlockThreads);
    segment.join_lane_bits = LaneBits(segment.quads(), kJoinThreads);
    steps += int64_t{segment.terms} << segment.sum_lane_bits;
  }
  const int64_t fair_slice = DivideUp(steps, queue.multiprocessors() * kThreadsWanted);

  Layout layout;
  std::vector<std::pair<Layout::Array<TileEdges>, Layout::Array<Quad>>> arrays;
  arrays.reserve(segments.size());
  int64_t largest_tile = 0;
  for (Segment& segment : segments) {
    const int64_t groups = kBlockThreads >> segment.sum_lane_bits;
    const int64_t slice =
        std::min({std::max(fair_slice, kShortestSlice),
                  std::max(kLongestSlice, kSmallTile / groups), kLargestTile / groups});
    segment.slice = static_cast<uint32_t>(slice);
    segment.tiles = static_cast<uint32_t>(DivideUp(segment.terms, slice * groups));
    largest_tile = std::max(largest_tile, slice * groups);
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

// Enqueues `segments`, each with at least one term, in at most three launches: the one of `Paths`
// that fits the most terms, the general path for the other segments, and the join. It takes the
// queue's scratch, and has all the memory it needs before it launches anything.
template <typename... Paths, typename Segment>
absl::Status RunSum(std::vector<Segment> segments, Queue& queue) {
  if (segments.empty()) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(const int64_t largest_tile, CutIntoTiles(segments, queue));

  struct Candidate {
    bool (*fits)(const Segment&);
    void (*kernel)(SegmentList<Segment>);
    int64_t terms = 0;
  };
  std::array candidates{
      Candidate{Paths::template Fits<Segment>, SumTilesKernel<Paths, Segment>}...};
  for (Candidate& candidate : candidates) {
    for (const Segment& segment : segments)
      candidate.terms += candidate.fits(segment) ? segment.terms : 0;
  }
  const Candidate best = std::ranges::max(candidates, {}, &Candidate::terms);

  const auto plain_blocks = [&](const Segment& segment) {
    return best.fits(segment) ? segment.tiles : 0;
  };
  const auto general_blocks = [&](const Segment& segment) {
    return segment.tiles - plain_blocks(segment);
  };
  const auto join_blocks = [](const Segment& segment) {
    return DivideUp(segment.tiles - 1, kJoinThreads >> segment.join_lane_bits);
  };
  ES_ASSIGN_OR_RETURN(const Segment* staged, queue.Stage<Segment>(segments));
  ES_ASSIGN_OR_RETURN(const auto plain, StageBlocks(segments, staged, plain_blocks, queue));
  ES_ASSIGN_OR_RETURN(const auto general, StageBlocks(segments, staged, general_blocks, queue));
  ES_ASSIGN_OR_RETURN(const auto join, StageBlocks(segments, staged, join_blocks, queue));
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
  const size_t shared = (largest_tile + 2) * sizeof(Term);
  ES_RETURN_IF_ERROR(launch(best.kernel, plain, kBlockThreads, shared));
  ES_RETURN_IF_ERROR(launch(SumTilesKernel<GeneralPath, Segment>, general, kBlockThreads, shared));
  return launch(JoinTilesKernel<Segment>, join, kJoinThreads, 0);
}

}  // namespace embedshard::kernels::cuda
