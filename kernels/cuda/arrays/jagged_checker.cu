#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/cuda/arrays/jagged_checker.h"
#include "kernels/cuda/runtime/segments.cuh"

namespace embedshard::kernels::cuda {
namespace {

constexpr int kIdsInABlock = 4 * kBlockThreads;
constexpr int kOffsetsInABlock = 8 * kBlockThreads;

// What one block has found of a key's offsets. A whole one crosses PCIe in one write.
struct alignas(16) Finding {
  KeySummary summary;  // With the lengths of its own bags alone.
  int32_t failed = 0;
};

struct Launch {
  JaggedCheck check;
  int32_t blocks_in_a_key = 0;
  Finding* findings = nullptr;  // One for each block of offsets, and then one for all ids.
};

// The last key in [low, high] that starts at or before id i. Safe on any offsets.
__device__ int32_t KeyOf(const JaggedCheck& check, int64_t i, int32_t low, int32_t high) {
  while (low < high) {
    const int32_t middle = high - (high - low) / 2;
    if (check.StartOf(middle) <= i) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

__device__ void TakeOffsets(const Launch& launch) {
  __shared__ int32_t shortest;
  __shared__ int32_t longest;
  const JaggedCheck& check = launch.check;
  const int32_t key = blockIdx.x / launch.blocks_in_a_key;
  const int64_t begin = int64_t{blockIdx.x % launch.blocks_in_a_key} * kOffsetsInABlock;
  const int64_t end = min(int64_t{check.bags} + 1, begin + kOffsetsInABlock);
  BagLengths lengths = KeySummary().lengths;
  if (threadIdx.x == 0) {
    shortest = lengths.shortest;
    longest = lengths.longest;
  }
  bool passed = true;
#pragma unroll 4
  for (int64_t i = begin + threadIdx.x; i < end; i += kBlockThreads) {
    passed &= check.TakeOffset(key, static_cast<int32_t>(i), lengths);
  }
  passed = __syncthreads_and(passed) != 0;
  atomicMin(&shortest, lengths.shortest);
  atomicMax(&longest, lengths.longest);
  __syncthreads();
  if (threadIdx.x != 0) return;
  const auto ids = static_cast<uint64_t>(check.StartOf(key + 1)) - check.StartOf(key);
  *reinterpret_cast<int4*>(launch.findings + blockIdx.x) =
      make_int4(static_cast<int32_t>(ids), shortest, longest, passed ? 0 : 1);
}

__device__ void TakeIds(const JaggedCheck& check, int64_t block, Finding& finding) {
  const int64_t begin = block * kIdsInABlock;
  const int64_t end = min(check.ids.size(), begin + kIdsInABlock);
  const int32_t first_key = KeyOf(check, begin, 0, check.keys - 1);
  const int32_t last_key = KeyOf(check, end - 1, first_key, check.keys - 1);
  bool passed = true;
#pragma unroll 4
  for (int64_t i = begin + threadIdx.x; i < end; i += kBlockThreads) {
    const int64_t id = check.ids[i];
    const int64_t limit = check.id_limits[KeyOf(check, i, first_key, last_key)];
    if (limit == kUnusedKey) continue;
    passed &= limit == kAnyId || (id >= 0 && id < limit);
    check.ids_copy.Set(i, id);
    if (check.id_weights != nullptr)
      passed &= isfinite(check.weights_copy[i] = check.id_weights[i]);
  }
  if (__syncthreads_and(passed) == 0 && threadIdx.x == 0) finding.failed = 1;
}

// The first blocks each take some of one key's offsets. The rest each take consecutive ids, and
// find their keys by searching the offsets, as the host does not yet know where a key begins.
__global__ void __launch_bounds__(kBlockThreads)
    CheckJaggedKernel(const __grid_constant__ Launch launch) {
  const int64_t offset_blocks = int64_t{launch.blocks_in_a_key} * launch.check.keys;
  if (blockIdx.x < offset_blocks) {
    TakeOffsets(launch);
  } else {
    TakeIds(launch.check, blockIdx.x - offset_blocks, launch.findings[offset_blocks]);
  }
}

}  // namespace

absl::StatusOr<bool> JaggedChecker::Check(const JaggedCheck& check, std::span<KeySummary> summaries,
                                          Queue& queue) {
  static_assert(sizeof(Finding) == sizeof(int4));
  const auto blocks_in_a_key = static_cast<int32_t>(
      check.offsets.empty() ? 0 : DivideUp(int64_t{check.bags} + 1, kOffsetsInABlock));
  const int64_t offset_blocks = int64_t{blocks_in_a_key} * check.keys;
  if (const size_t bytes = (offset_blocks + 1) * sizeof(Finding); bytes > findings_.size()) {
    constexpr size_t kLeastBytes = size_t{64} << 10;
    ES_ASSIGN_OR_RETURN(findings_,
                        Allocate(std::bit_ceil(std::max(bytes, kLeastBytes)), Memory::kPinned));
  }
  const Launch launch{check, blocks_in_a_key, findings_.data<Finding>()};
  launch.findings[offset_blocks] = {};
  if (const int64_t blocks = offset_blocks + DivideUp(check.ids.size(), kIdsInABlock); blocks > 0) {
    CheckJaggedKernel<<<blocks, kBlockThreads, 0, queue.stream()>>>(launch);
    ES_RETURN_IF_ERROR(Launched("checking a batch"));
  }
  ES_RETURN_IF_ERROR(queue.Wait());

  const Finding* next = launch.findings;
  for (KeySummary& summary : summaries) {
    summary = {.ids = static_cast<int32_t>(check.ids.size())};
    for (const Finding* const end = next + blocks_in_a_key; next != end; ++next) {
      if (next->failed != 0) return false;
      summary = {next->summary.ids,
                 {std::min(summary.lengths.shortest, next->summary.lengths.shortest),
                  std::max(summary.lengths.longest, next->summary.lengths.longest)}};
    }
  }
  return next->failed == 0;
}

}  // namespace embedshard::kernels::cuda
