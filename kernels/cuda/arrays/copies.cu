#include <vector>

#include "kernels/cuda/arrays/copies.h"
#include "kernels/cuda/runtime/segments.cuh"

namespace embedshard::kernels::cuda {
namespace {

struct CopySegment : BlockCopy {
  static constexpr int kInFlight = 4;
  static constexpr int64_t kBlockBytes = kBlockThreads * kInFlight * sizeof(uint4);

  int64_t blocks() const { return DivideUp(bytes, kBlockBytes); }
};

// A block copies kBlockBytes: as vectors if it can, and otherwise as words.
__global__ void CopyBlocksKernel(SegmentList<CopySegment> list) {
  const auto [segment, block] = list.Find();
  const int64_t begin = block * CopySegment::kBlockBytes;
  const int64_t bytes = min(segment.bytes - begin, CopySegment::kBlockBytes);
  const uintptr_t from = reinterpret_cast<uintptr_t>(segment.from) + begin;
  const uintptr_t to = reinterpret_cast<uintptr_t>(segment.to) + begin;
  if (bytes == CopySegment::kBlockBytes && (from | to) % sizeof(uint4) == 0) {
    uint4 values[CopySegment::kInFlight];
    for (int i = 0; i < CopySegment::kInFlight; ++i) {
      values[i] = reinterpret_cast<const uint4*>(from)[i * kBlockThreads + threadIdx.x];
    }
    for (int i = 0; i < CopySegment::kInFlight; ++i) {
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
  std::vector<CopySegment> segments;
  for (const BlockCopy& copy : copies) segments.push_back({copy});
  return LaunchSegments(CopyBlocksKernel, segments, "copying arrays", queue);
}

}  // namespace embedshard::kernels::cuda
