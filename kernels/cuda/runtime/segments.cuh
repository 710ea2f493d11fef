// Lets one launch serve many tables or features. Each takes a segment: a range of its blocks.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "base/status_macros.h"
#include "kernels/cuda/runtime/launch.cuh"
#include "kernels/cuda/runtime/queue.h"
#include "kernels/cuda/runtime/status.h"

namespace embedshard::kernels::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;
inline constexpr int kBlockThreads = 256;

__host__ __device__ constexpr int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Log2 of the threads that share a row of `items` pieces: a power of two, at most `limit`.
inline int LaneBits(int64_t items, int64_t limit) {
  return std::bit_width(static_cast<uint64_t>(std::min(items, limit) - 1));
}

// The sum of `value` over this lane and those before it. Whole warps must call it.
__device__ __forceinline__ uint32_t SumUpToLane(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += earlier;
  }
  return value;
}

template <typename Segment>
struct SegmentList {
  struct Found {
    const Segment& segment;
    uint32_t block;  // Within the segment.
  };

  // The calling block's segment, by a 32-way search. Whole warps must call it.
  __device__ Found Find() const {
    __builtin_assume(__isGlobal(segments));
    if (blocks_each != 0) return {segments[blockIdx.x / blocks_each], blockIdx.x % blocks_each};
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
    return {segments[index], blockIdx.x - first};
  }

  // As Find, but copies the segment into the block's shared memory, where reading a field when it
  // is needed costs less than a register to keep it in. The whole block must call it.
  __device__ Found FindShared() const {
    static_assert(sizeof(Segment) % sizeof(uint2) == 0 &&
                  sizeof(Segment) <= kBlockThreads * sizeof(uint2));
    __shared__ uint2 words[sizeof(Segment) / sizeof(uint2)];
    const Found found = Find();
    if (threadIdx.x < sizeof(Segment) / sizeof(uint2)) {
      words[threadIdx.x] = __ldg(reinterpret_cast<const uint2*>(&found.segment) + threadIdx.x);
    }
    __syncthreads();
    return {*reinterpret_cast<const Segment*>(words), found.block};
  }

  const Segment* segments = nullptr;
  const uint32_t* first_blocks = nullptr;
  int count = 0;
  uint32_t blocks = 0;
  uint32_t blocks_each = 0;  // Set if all segments take as many, which saves the search.
};

// Uploads the blocks of a launch, in which segments[i] takes blocks_of(segments[i]), which may be
// none. `uploaded` is the device copy of `segments`.
template <typename Segment, typename BlocksOf>
absl::StatusOr<SegmentList<Segment>> UploadBlocks(
    std::type_identity_t<std::span<const Segment>> segments, const Segment* uploaded,
    BlocksOf blocks_of, Queue& queue) {
  std::vector<uint32_t> first_blocks;
  first_blocks.reserve(segments.size());
  int64_t blocks = 0;
  int64_t blocks_each = segments.empty() ? 0 : blocks_of(segments.front());
  for (const Segment& segment : segments) {
    const int64_t own = blocks_of(segment);
    if (own != blocks_each) blocks_each = 0;
    first_blocks.push_back(static_cast<uint32_t>(blocks));
    blocks += own;
  }
  if (blocks > INT32_MAX) {
    return absl::ResourceExhaustedError("the batch is too large for one launch; split it");
  }
  if (blocks_each != 0) first_blocks.clear();
  ES_ASSIGN_OR_RETURN(const uint32_t* uploaded_blocks, queue.Upload<uint32_t>(first_blocks));
  return SegmentList<Segment>{uploaded, uploaded_blocks, static_cast<int>(segments.size()),
                              static_cast<uint32_t>(blocks), static_cast<uint32_t>(blocks_each)};
}

// Uploads `segments`, each of which takes segment.blocks() blocks.
template <typename Segment>
absl::StatusOr<SegmentList<Segment>> UploadSegments(const std::vector<Segment>& segments,
                                                    Queue& queue) {
  ES_ASSIGN_OR_RETURN(const Segment* uploaded, queue.Upload<Segment>(segments));
  return UploadBlocks(
      segments, uploaded, [](const Segment& segment) { return segment.blocks(); }, queue);
}

// `list` must have been sent.
template <typename Segment>
absl::Status LaunchUploaded(void (*kernel)(SegmentList<Segment>), const SegmentList<Segment>& list,
                            const char* doing, Queue& queue) {
  if (list.blocks == 0) return absl::OkStatus();
  kernel<<<list.blocks, kBlockThreads, 0, queue.stream()>>>(list);
  return Launched(doing);
}

// Launches `kernel` once over all `segments`.
template <typename Segment>
absl::Status LaunchSegments(void (*kernel)(SegmentList<Segment>),
                            const std::vector<Segment>& segments, const char* doing, Queue& queue) {
  ES_ASSIGN_OR_RETURN(const SegmentList<Segment> list, UploadSegments(segments, queue));
  ES_RETURN_IF_ERROR(queue.Send());
  return LaunchUploaded(kernel, list, doing, queue);
}

}  // namespace embedshard::kernels::cuda
