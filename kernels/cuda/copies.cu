#include <vector>

#include "kernels/cuda/copies.h"
#include "kernels/cuda/jobs.cuh"

namespace embedshard::kernels::cuda {
namespace {

struct CopyJob : BlockCopy {
  static constexpr int kInFlight = 4;
  static constexpr int64_t kBlockBytes = kBlockThreads * kInFlight * sizeof(uint4);

  int64_t blocks() const { return DivideUp(bytes, kBlockBytes); }
};

// A block copies kBlockBytes: as vectors if it can, and otherwise as words.
__global__ void CopyBlocksKernel(JobList<CopyJob> list) {
  const auto [job, block] = list.Find();
  const int64_t begin = block * CopyJob::kBlockBytes;
  const int64_t bytes = min(job.bytes - begin, CopyJob::kBlockBytes);
  const uintptr_t from = reinterpret_cast<uintptr_t>(job.from) + begin;
  const uintptr_t to = reinterpret_cast<uintptr_t>(job.to) + begin;
  if (bytes == CopyJob::kBlockBytes && (from | to) % sizeof(uint4) == 0) {
    uint4 values[CopyJob::kInFlight];
    for (int i = 0; i < CopyJob::kInFlight; ++i) {
      values[i] = reinterpret_cast<const uint4*>(from)[i * kBlockThreads + threadIdx.x];
    }
    for (int i = 0; i < CopyJob::kInFlight; ++i) {
      reinterpret_cast<uint4*>(to)[i * kBlockThreads + threadIdx.x] = values[i];
    }
    return;
  }
  const auto* __restrict__ source = reinterpret_cast<const uint32_t*>(from);
  auto* __restrict__ target = reinterpret_cast<uint32_t*>(to);
  for (int i = threadIdx.x; i < bytes / 4; i += kBlockThreads) target[i] = source[i];
}

}  // namespace

absl::Status CopyBlocks(std::span<const BlockCopy> copies, Queue& queue) {
  std::vector<CopyJob> jobs;
  for (const BlockCopy& copy : copies) jobs.push_back({copy});
  return LaunchJobs(CopyBlocksKernel, jobs, "copying arrays", queue);
}

}  // namespace embedshard::kernels::cuda
