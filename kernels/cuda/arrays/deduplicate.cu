// A hash table for each list, in which each distinct id's entry ends up as its first position.
// A running sum over those positions then numbers the distinct ids.
#include <algorithm>
#include <vector>

#include "kernels/cuda/arrays/deduplicate.h"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sort/running_sum.h"
#include "kernels/id_index.h"

namespace embedshard::kernels::cuda {
namespace {

constexpr const char* kDoing = "removing repeated ids";

// In every kernel a thread takes one id.
struct ListSegment {
  // An empty list still needs a thread, to write its result.
  int64_t blocks() const { return std::max<int64_t>(DivideUp(count, kBlockThreads), 1); }

  Deduplication list;
  uint64_t salt;
  uint32_t* entries;  // Twice as many as there are ids.
  uint32_t* firsts;   // Of each id: its entry, and then its first position.
  uint32_t* ranks;    // 1 at first positions, and then the running sum of that over all lists.
  uint32_t count;
};

__global__ void EnterIdsKernel(SegmentList<ListSegment> segments) {
  const auto [segment, block] = segments.FindShared();
  const uint32_t i = block * kBlockThreads + threadIdx.x;
  if (i == 0) *segment.list.result = {};
  const unsigned active = __ballot_sync(kWholeWarp, i < segment.count);
  if (i >= segment.count) return;

  // Of a warp's equal ids only the first goes on, which spares a hot id's entry most atomics.
  const int64_t id = segment.list.ids[i];
  const int leader = __ffs(__match_any_sync(active, id)) - 1;
  const uint32_t size = 2 * segment.count;
  uint32_t at = FirstProbe(id, segment.salt, size);
  while (threadIdx.x % kWarpSize == leader) {
    uint32_t held = __ldcg(segment.entries + at);
    if (held == IdIndex::kEmpty) held = atomicCAS(segment.entries + at, IdIndex::kEmpty, i);
    if (held == IdIndex::kEmpty) break;
    if (segment.list.ids[held] == id) {
      if (i < held) atomicMin(segment.entries + at, i);
      break;
    }
    at = at + 1 == size ? 0 : at + 1;
  }
  segment.firsts[i] = __shfl_sync(active, at, leader);
}

__global__ void FindFirstsKernel(SegmentList<ListSegment> segments) {
  const auto [segment, block] = segments.FindShared();
  const uint32_t i = block * kBlockThreads + threadIdx.x;
  if (i >= segment.count) return;
  const uint32_t first = segment.entries[segment.firsts[i]];
  segment.firsts[i] = first;
  segment.ranks[i] = first == i;
  if (segment.list.frequencies != nullptr) segment.list.frequencies[i] = 0;
}

__global__ void WriteUniqueKernel(SegmentList<ListSegment> segments) {
  const auto [segment, block] = segments.FindShared();
  const Deduplication& list = segment.list;
  const uint32_t i = block * kBlockThreads + threadIdx.x;
  if (i >= segment.count) return;
  const uint32_t first = segment.firsts[i];
  const auto place = static_cast<int32_t>(segment.ranks[first] - segment.ranks[0]);
  list.inverse[i] = place;
  if (list.frequencies != nullptr) atomicAdd(list.frequencies + place, 1);
  if (i == segment.count - 1) list.result->count = segment.ranks[i] - segment.ranks[0] + 1;
  if (first != i) return;
  const int64_t id = list.ids[i];
  list.unique.Set(place, id);
  if (list.sought.Is(id)) list.result->sought_place = place;
}

// `lists` have `count` ids.
absl::Status DeduplicateTogether(std::span<const Deduplication> lists, uint32_t count,
                                 Queue& queue) {
  ES_ASSIGN_OR_RETURN(const size_t sum_bytes, RunningSumScratchBytes(count));
  Layout layout;
  const auto entries = layout.Add<uint32_t>(size_t{2} * count);
  const auto firsts = layout.Add<uint32_t>(count);
  const auto ranks = layout.Add<uint32_t>(count);
  const auto work = layout.Add<std::byte>(sum_bytes);
  ES_ASSIGN_OR_RETURN(std::byte * scratch, queue.scratch().Reserve(layout.bytes()));

  std::vector<ListSegment> segments;
  size_t first = 0;
  for (const Deduplication& list : lists) {
    segments.push_back({list, HashSalt(), entries.In(scratch) + 2 * first,
                        firsts.In(scratch) + first, ranks.In(scratch) + first,
                        static_cast<uint32_t>(list.ids.size())});
    first += list.ids.size();
  }
  ES_ASSIGN_OR_RETURN(const SegmentList<ListSegment> staged, StageSegments(segments, queue));
  ES_RETURN_IF_ERROR(queue.Send());
  if (count == 0) return LaunchStaged(EnterIdsKernel, staged, kDoing, queue);

  const cudaStream_t stream = queue.stream();
  ES_RETURN_IF_ERROR(ToStatus(
      cudaMemsetAsync(entries.In(scratch), 0xFF, 2 * sizeof(uint32_t) * count, stream), kDoing));
  ES_RETURN_IF_ERROR(LaunchStaged(EnterIdsKernel, staged, kDoing, queue));
  ES_RETURN_IF_ERROR(LaunchStaged(FindFirstsKernel, staged, kDoing, queue));
  ES_RETURN_IF_ERROR(RunningSum(ranks.In(scratch), count, {work.In(scratch), sum_bytes}, stream));
  return LaunchStaged(WriteUniqueKernel, staged, kDoing, queue);
}

}  // namespace

absl::Status Deduplicate(std::span<const Deduplication> lists, Queue& queue) {
  while (!lists.empty()) {
    size_t taken = 0;
    int64_t count = 0;
    do {
      count += lists[taken].ids.size();
    } while (++taken < lists.size() && count + lists[taken].ids.size() <= kMaxBatchSize);
    ES_RETURN_IF_ERROR(
        DeduplicateTogether(lists.first(taken), static_cast<uint32_t>(count), queue));
    lists = lists.subspan(taken);
  }
  return absl::OkStatus();
}

}  // namespace embedshard::kernels::cuda
