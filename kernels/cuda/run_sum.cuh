// Sizes and launches a run sum.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/jobs.cuh"
#include "kernels/cuda/join_tiles.cuh"
#include "kernels/cuda/run_sum_job.cuh"
#include "kernels/cuda/sum_tiles.cuh"

namespace embedshard::kernels::cuda {

// Cuts each job into tiles, and gives it room for their partial sums in the queue's scratch.
// Returns the terms in the largest tile.
template <typename Job>
absl::StatusOr<int64_t> CutIntoTiles(std::vector<Job>& jobs, Queue& queue) {
  // Long slices leave fewer partial sums; short ones fill the GPU and let its blocks end together.
  constexpr int64_t kShortestSlice = 2;
  constexpr int64_t kLongestSlice = 16;
  constexpr int64_t kThreadsWanted = 1536;  // For each multiprocessor, over the launch.
  // Wide rows leave a block few groups and narrow rows many, so these bound the slice as well.
  constexpr int64_t kSmallTile = 128;
  constexpr int64_t kLargestTile = 1024;

  int64_t steps = 0;
  for (Job& job : jobs) {
    job.sum_lane_bits = LaneBits(DivideUp(job.quads(), kSumQuads), kBlockThreads);
    job.join_lane_bits = LaneBits(job.quads(), kJoinThreads);
    steps += int64_t{job.terms} << job.sum_lane_bits;
  }
  const int64_t fair_slice = DivideUp(steps, queue.multiprocessors() * kThreadsWanted);

  Layout layout;
  std::vector<std::pair<Layout::Array<TileEdges>, Layout::Array<Quad>>> arrays;
  arrays.reserve(jobs.size());
  int64_t largest_tile = 0;
  for (Job& job : jobs) {
    const int64_t groups = kBlockThreads >> job.sum_lane_bits;
    const int64_t slice =
        std::min({std::max(fair_slice, kShortestSlice),
                  std::max(kLongestSlice, kSmallTile / groups), kLargestTile / groups});
    job.slice = static_cast<uint32_t>(slice);
    job.tiles = static_cast<uint32_t>(DivideUp(job.terms, slice * groups));
    largest_tile = std::max(largest_tile, slice * groups);
    arrays.emplace_back(layout.Add<TileEdges>(job.tiles),
                        layout.Add<Quad>(size_t{job.tiles} * 2 * job.quads()));
  }
  ES_ASSIGN_OR_RETURN(std::byte * scratch, queue.scratch().Reserve(layout.bytes()));
  for (size_t i = 0; i < jobs.size(); ++i) {
    jobs[i].edges = arrays[i].first.In(scratch);
    jobs[i].partials = arrays[i].second.In(scratch);
  }
  return largest_tile;
}

// Enqueues `jobs`, each with at least one term, in at most three launches: the one of `Paths` that
// fits the most terms, the general path for the other jobs, and the join. It takes the queue's
// scratch, and has all the memory it needs before it launches anything.
template <typename... Paths, typename Job>
absl::Status RunSum(std::vector<Job> jobs, Queue& queue) {
  if (jobs.empty()) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(const int64_t largest_tile, CutIntoTiles(jobs, queue));

  struct Candidate {
    bool (*fits)(const Job&);
    void (*kernel)(JobList<Job>);
    int64_t terms = 0;
  };
  std::array candidates{Candidate{Paths::template Fits<Job>, SumTilesKernel<Paths, Job>}...};
  for (Candidate& candidate : candidates) {
    for (const Job& job : jobs) candidate.terms += candidate.fits(job) ? job.terms : 0;
  }
  const Candidate best = std::ranges::max(candidates, {}, &Candidate::terms);

  const auto plain_blocks = [&](const Job& job) { return best.fits(job) ? job.tiles : 0; };
  const auto general_blocks = [&](const Job& job) { return job.tiles - plain_blocks(job); };
  const auto join_blocks = [](const Job& job) {
    return DivideUp(job.tiles - 1, kJoinThreads >> job.join_lane_bits);
  };
  ES_ASSIGN_OR_RETURN(const Job* staged, queue.Stage<Job>(jobs));
  ES_ASSIGN_OR_RETURN(const auto plain, StageBlocks(jobs, staged, plain_blocks, queue));
  ES_ASSIGN_OR_RETURN(const auto general, StageBlocks(jobs, staged, general_blocks, queue));
  ES_ASSIGN_OR_RETURN(const auto join, StageBlocks(jobs, staged, join_blocks, queue));
  ES_RETURN_IF_ERROR(queue.Send());

  // Rows change from the first launch on, so no failure may pass for a harmless one. That launch
  // waits for the kernels that have written the sum's input.
  bool begun = false;
  const auto launch = [&](auto kernel, const JobList<Job>& list, unsigned threads, size_t shared) {
    const absl::Status status =
        LaunchEarly(kernel, {list.blocks, threads, shared, begun}, "summing rows", queue, list);
    begun |= list.blocks > 0;
    return status.ok() ? status : absl::InternalError(status.message());
  };
  const size_t shared = (largest_tile + 2) * sizeof(Term);
  ES_RETURN_IF_ERROR(launch(best.kernel, plain, kBlockThreads, shared));
  ES_RETURN_IF_ERROR(launch(SumTilesKernel<GeneralPath, Job>, general, kBlockThreads, shared));
  return launch(JoinTilesKernel<Job>, join, kJoinThreads, 0);
}

}  // namespace embedshard::kernels::cuda
