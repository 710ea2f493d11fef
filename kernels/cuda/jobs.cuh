// Lets one launch serve many tables or features. Each is a job that takes a range of blocks.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/queue.h"
#include "kernels/cuda/status.h"
#include "kernels/status_macros.h"

namespace embedshard::kernels::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;
inline constexpr int kBlockThreads = 256;

__host__ __device__ constexpr int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Log2 of the threads that share a row of `items` pieces: a power of two, at most `limit`.
inline int LaneBits(int64_t items, int64_t limit) {
  return std::bit_width(static_cast<uint64_t>(std::min(items, limit) - 1));
}

template <typename Job>
struct JobList {
  struct Found {
    const Job& job;
    uint32_t block;  // Within the job.
  };

  // The calling block's job, by a 32-way search. Whole warps must call it.
  __device__ Found Find() const {
    const int lane = threadIdx.x % kWarpSize;
    int index = 0;
    uint32_t first = 0;
    for (int span = count; span > 1;) {
      const int stride = (span + kWarpSize - 1) / kWarpSize;
      const uint32_t probe =
          lane * stride < span ? __ldg(first_blocks + index + lane * stride) : ~0U;
      const int last = __popc(__ballot_sync(kWholeWarp, probe <= blockIdx.x)) - 1;
      first = __shfl_sync(kWholeWarp, probe, last);
      index += last * stride;
      span = min(stride, span - last * stride);
    }
    __builtin_assume(__isGlobal(jobs));
    return {jobs[index], blockIdx.x - first};
  }

  // As Find, but copies the job into the block's shared memory, where reading a field when it is
  // needed costs less than a register to keep it in. The whole block must call it.
  __device__ Found FindShared() const {
    static_assert(sizeof(Job) % sizeof(uint2) == 0 && sizeof(Job) <= kBlockThreads * sizeof(uint2));
    __shared__ uint2 words[sizeof(Job) / sizeof(uint2)];
    const Found found = Find();
    if (threadIdx.x < sizeof(Job) / sizeof(uint2)) {
      words[threadIdx.x] = __ldg(reinterpret_cast<const uint2*>(&found.job) + threadIdx.x);
    }
    __syncthreads();
    return {*reinterpret_cast<const Job*>(words), found.block};
  }

  const Job* jobs = nullptr;
  const uint32_t* first_blocks = nullptr;
  int count = 0;
  uint32_t blocks = 0;
};

// Stages the blocks of a launch, in which jobs[i] takes blocks_of(jobs[i]), which may be none.
// `staged` is the device copy of `jobs`.
template <typename Job, typename BlocksOf>
absl::StatusOr<JobList<Job>> StageBlocks(const std::vector<Job>& jobs, const Job* staged,
                                         BlocksOf blocks_of, Queue& queue) {
  std::vector<uint32_t> first_blocks;
  first_blocks.reserve(jobs.size());
  int64_t blocks = 0;
  for (const Job& job : jobs) {
    first_blocks.push_back(static_cast<uint32_t>(blocks));
    blocks += blocks_of(job);
  }
  if (blocks > INT32_MAX) {
    return absl::ResourceExhaustedError("the batch is too large for one launch; split it");
  }
  ES_ASSIGN_OR_RETURN(const uint32_t* staged_blocks, queue.Stage<uint32_t>(first_blocks));
  return JobList<Job>{staged, staged_blocks, static_cast<int>(jobs.size()),
                      static_cast<uint32_t>(blocks)};
}

// Stages `jobs`, each of which takes job.blocks() blocks.
template <typename Job>
absl::StatusOr<JobList<Job>> StageJobs(const std::vector<Job>& jobs, Queue& queue) {
  ES_ASSIGN_OR_RETURN(const Job* staged, queue.Stage<Job>(jobs));
  return StageBlocks(jobs, staged, [](const Job& job) { return job.blocks(); }, queue);
}

// `list` must have been sent.
template <typename Job>
absl::Status LaunchStaged(void (*kernel)(JobList<Job>), const JobList<Job>& list, const char* doing,
                          Queue& queue) {
  if (list.blocks == 0) return absl::OkStatus();
  kernel<<<list.blocks, kBlockThreads, 0, queue.stream()>>>(list);
  return Launched(doing);
}

// Launches `kernel` once over all `jobs`.
template <typename Job>
absl::Status LaunchJobs(void (*kernel)(JobList<Job>), const std::vector<Job>& jobs,
                        const char* doing, Queue& queue) {
  ES_ASSIGN_OR_RETURN(const JobList<Job> list, StageJobs(jobs, queue));
  ES_RETURN_IF_ERROR(queue.Send());
  return LaunchStaged(kernel, list, doing, queue);
}

}  // namespace embedshard::kernels::cuda
