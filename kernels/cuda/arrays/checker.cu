#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>

#include "kernels/cuda/arrays/checker.h"
#include "kernels/cuda/arrays/matrix_items.cuh"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/fault.h"

namespace embedshard::kernels::cuda {
namespace {

// One for each block. The host clears it, and the block writes only what it has to say.
struct Finding {
  Fault fault;
  BagLengths lengths;
};

struct CheckSegment {
  enum class Kind : uint8_t { kIds, kOffsets, kFinite };

  // Few enough that the host reads their findings at once, and enough to fill the GPU.
  static constexpr int64_t kMostBlocks = 1024;
  static constexpr int64_t kLeastBlockItems = 8 * kBlockThreads;

  void SetItems(int64_t count) {
    items = count;
    block_items = DivideUp(std::max(DivideUp(count, kMostBlocks), int64_t{1}), kLeastBlockItems) *
                  kLeastBlockItems;
  }
  int64_t blocks() const { return DivideUp(items, block_items); }

  Kind kind = Kind::kIds;
  IdCheck ids;
  OffsetCheck offsets;
  MatrixItems finite;
  int64_t items = 0;
  int64_t block_items = 1;
  Finding* findings = nullptr;
};

// A block takes consecutive items, and its threads take them in turn.
__global__ void __launch_bounds__(kBlockThreads) CheckKernel(SegmentList<CheckSegment> list) {
  __shared__ unsigned long long first_fault;
  __shared__ int32_t shortest;
  __shared__ int32_t longest;
  if (threadIdx.x == 0) {
    first_fault = ~0ULL;
    shortest = INT32_MAX;
    longest = 0;
  }
  const auto [segment, block] = list.FindShared();
  const int64_t begin = block * segment.block_items + threadIdx.x;
  const int64_t end = min(segment.items, (block + 1) * segment.block_items);

  Fault fault;
  const auto examine_each = [&](auto examine) {
    for (int64_t i = begin; i < end && !fault.found(); i += kBlockThreads) fault = examine(i);
  };
  if (segment.kind == CheckSegment::Kind::kIds) {
    examine_each([&](int64_t i) { return Examine(segment.ids, i); });
  } else if (segment.kind == CheckSegment::Kind::kOffsets) {
    BagLengths lengths = NoLengths(segment.offsets);
    examine_each([&](int64_t i) { return Examine(segment.offsets, i, lengths); });
    atomicMin(&shortest, lengths.shortest);
    atomicMax(&longest, lengths.longest);
  } else {
    // With no early exit, many loads are in flight.
    const MatrixItems finite = segment.finite;
    bool passed = finite.width > 1;
    if (passed) {
#pragma unroll 4
      for (int64_t i = begin; i < end; i += kBlockThreads) passed &= finite.VectorIsFinite(i);
    }
    if (!passed) examine_each([&](int64_t i) { return finite.Examine(i); });
  }

  const auto position = static_cast<unsigned long long>(fault.position);
  if (fault.found()) atomicMin(&first_fault, position);
  __syncthreads();
  Finding& finding = segment.findings[block];
  if (fault.found() && position == first_fault) finding.fault = fault;
  if (threadIdx.x == 0 && segment.kind == CheckSegment::Kind::kOffsets) {
    finding.lengths = {shortest, longest};
  }
}

CheckSegment SegmentFor(const ArrayCheck& check) {
  CheckSegment segment;
  if (const auto* ids = std::get_if<IdCheck>(&check)) {
    segment.ids = *ids;
    segment.SetItems(ids->ids.size());
  } else if (const auto* offsets = std::get_if<OffsetCheck>(&check)) {
    segment.kind = CheckSegment::Kind::kOffsets;
    segment.offsets = *offsets;
    segment.SetItems(offsets->offsets.size());
  } else {
    segment.kind = CheckSegment::Kind::kFinite;
    segment.finite = MatrixItems(std::get<FiniteCheck>(check).matrix);
    segment.SetItems(segment.finite.count());
  }
  return segment;
}

Verdict Gather(const ArrayCheck& check, const CheckSegment& segment) {
  Verdict verdict;
  if (segment.kind == CheckSegment::Kind::kOffsets) verdict.lengths = NoLengths(segment.offsets);
  for (const Finding& finding : std::span(segment.findings, segment.blocks())) {
    if (finding.fault.found()) return {Describe(check, finding.fault), {}};
    verdict.lengths.shortest = std::min(verdict.lengths.shortest, finding.lengths.shortest);
    verdict.lengths.longest = std::max(verdict.lengths.longest, finding.lengths.longest);
  }
  return verdict;
}

}  // namespace

absl::StatusOr<std::vector<Verdict>> Checker::Check(std::span<const ArrayCheck> checks,
                                                    Queue& queue) {
  std::vector<Verdict> verdicts(checks.size());
  std::vector<CheckSegment> segments(checks.size());
  size_t blocks = 0;
  for (size_t i = 0; i < checks.size(); ++i) {
    verdicts[i].status.Update(CheckShape(checks[i]));
    if (verdicts[i].status.ok()) segments[i] = SegmentFor(checks[i]);
    blocks += segments[i].blocks();
  }
  if (blocks * sizeof(Finding) > findings_.size()) {
    constexpr size_t kLeastBytes = size_t{256} << 10;
    ES_ASSIGN_OR_RETURN(
        findings_,
        Allocate(std::bit_ceil(std::max(blocks * sizeof(Finding), kLeastBytes)), Memory::kPinned));
  }
  Finding* next = findings_.data<Finding>();
  std::uninitialized_fill_n(next, blocks, Finding());
  for (CheckSegment& segment : segments) {
    segment.findings = next;
    next += segment.blocks();
  }

  ES_RETURN_IF_ERROR(LaunchSegments(CheckKernel, segments, "checking a batch", queue));
  ES_RETURN_IF_ERROR(queue.Wait());
  for (size_t i = 0; i < checks.size(); ++i) {
    if (verdicts[i].status.ok()) verdicts[i] = Gather(checks[i], segments[i]);
  }
  return verdicts;
}

}  // namespace embedshard::kernels::cuda
