// A hash table for each list, in which each distinct id's entry ends up as its first position. A
// bit marks each such position, and the number of marks before it numbers the id.
#include <algorithm>
#include <functional>
#include <vector>

#include "kernels/cuda/arrays/deduplicate.h"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/rules/id_index.h"

namespace embedshard::kernels::cuda {
namespace {

constexpr const char* kDoing = "removing repeated ids";

// A block takes a tile of ids, and a thread a few of them, a block's width apart.
constexpr int kIdsPerThread = 4;
constexpr int kTileIds = kIdsPerThread * kBlockThreads;

// Marks are counted in stretches of this many words, so that a tile need not count all before it.
constexpr int kStretchWords = 4 * kBlockThreads;

struct alignas(8) RankedMarks {
  // Among the distinct ids, of the one whose first position is in this word.
  __device__ int32_t PlaceOf(uint32_t position) const {
    return static_cast<int32_t>(before + __popc(marks & ((1U << position % kWarpSize) - 1)));
  }

  uint32_t marks;
  uint32_t before;  // In earlier words.
};

struct ListSegment {
  int64_t blocks() const { return DivideUp(count, kTileIds); }
  int64_t stretches() const { return std::max<int64_t>(DivideUp(words(), kStretchWords), 1); }
  __host__ __device__ uint32_t words() const { return (count + kWarpSize - 1) / kWarpSize; }

  Deduplication list;
  uint64_t salt;
  uint32_t* entries;   // Twice as many as there are ids.
  uint32_t* unmarked;  // A bit for each id, inverted so that one fill prepares the entries too.
  RankedMarks* ranks;  // For each word of those.
  uint32_t* stretch_counts;
  uint32_t* probes;  // Each id's entry.
  uint32_t count;
};

// A hash table whose entry for an id is the least position that has been entered for it.
template <typename Ids>
struct FirstPositions {
  // Enters those of a thread's ids that are `pending`, all at once, and leaves their entries in
  // `at`. Calls took(n, displaced) if id n has taken its entry from a later position, or kEmpty.
  template <typename Took>
  __device__ __forceinline__ void Enter(const int64_t (&own)[kIdsPerThread], uint32_t first,
                                        uint32_t pending, uint32_t (&at)[kIdsPerThread],
                                        Took took) const {
#pragma unroll
    for (int n = 0; n < kIdsPerThread; ++n) at[n] = FirstProbe(own[n], salt, size);
    while (pending != 0) {
      uint32_t held[kIdsPerThread];
      int64_t holders[kIdsPerThread];
      const auto for_each = [&](auto f) {
#pragma unroll
        for (int n = 0; n < kIdsPerThread; ++n) {
          if ((pending >> n & 1) != 0) f(n, first + n * kBlockThreads);
        }
      };
      for_each(
          [&](int n, uint32_t i) { held[n] = atomicCAS(entries + at[n], IdIndex::kEmpty, i); });
      for_each([&](int n, uint32_t) {
        holders[n] = held[n] == IdIndex::kEmpty ? own[n] : ids[held[n]];
      });
      for_each([&](int n, uint32_t i) {
        if (holders[n] != own[n] || held[n] == IdIndex::kEmpty || held[n] < i) return;
        held[n] = atomicMin(entries + at[n], i);
      });
      for_each([&](int n, uint32_t i) {
        if (holders[n] != own[n]) {
          at[n] = at[n] + 1 == size ? 0 : at[n] + 1;
          return;
        }
        if (i < held[n]) took(n, held[n]);
        pending &= ~(1U << n);
      });
    }
  }

  uint32_t* entries;
  uint32_t size;
  uint64_t salt;
  Ids ids;
};

__global__ void __launch_bounds__(kBlockThreads) EnterIdsKernel(SegmentList<ListSegment> segments) {
  constexpr uint32_t kTileEntries = 4 * kTileIds;
  __shared__ int64_t tile_ids[kTileIds];
  __shared__ uint32_t tile_entries[kTileEntries];
  __shared__ uint32_t tile_probes[kTileIds];
  const auto found = segments.FindShared();
  const ListSegment& segment = found.segment;
  const uint32_t first = found.block * kTileIds + threadIdx.x;
  AwaitPreviousKernel();

  // Phase 1: of the tile's equal ids only the first goes on, which spares a hot id's entry most
  // atomics.
  int64_t ids[kIdsPerThread];
  uint32_t present = 0;
#pragma unroll
  for (int n = 0; n < kIdsPerThread; ++n) {
    ids[n] = segment.list.ids[min(first + n * kBlockThreads, segment.count - 1)];
    present |= first + n * kBlockThreads < segment.count ? 1U << n : 0;
  }
  for (uint32_t i = threadIdx.x; i < kTileEntries; i += kBlockThreads) {
    tile_entries[i] = IdIndex::kEmpty;
  }
#pragma unroll
  for (int n = 0; n < kIdsPerThread; ++n) tile_ids[threadIdx.x + n * kBlockThreads] = ids[n];
  __syncthreads();
  uint32_t leaders[kIdsPerThread];
  FirstPositions<const int64_t*>{tile_entries, kTileEntries, segment.salt, tile_ids}.Enter(
      ids, threadIdx.x, present, leaders, [](int, uint32_t) {});
  __syncthreads();
  uint32_t leading = 0;
#pragma unroll
  for (int n = 0; n < kIdsPerThread; ++n) {
    leaders[n] = tile_entries[leaders[n]];
    leading |= leaders[n] == threadIdx.x + n * kBlockThreads ? 1U << n : 0;
  }

  // Phase 2: a position's bit flips when it takes an entry, and again if it loses that.
  uint32_t at[kIdsPerThread];
  uint32_t taken = 0;
  FirstPositions<IndexView>{segment.entries, 2 * segment.count, segment.salt, segment.list.ids}
      .Enter(ids, first, leading, at, [&](int n, uint32_t displaced) {
        taken |= 1U << n;
        if (displaced == IdIndex::kEmpty) return;
        atomicXor(segment.unmarked + displaced / kWarpSize, 1U << displaced % kWarpSize);
      });
#pragma unroll
  for (int n = 0; n < kIdsPerThread; ++n) {
    tile_probes[threadIdx.x + n * kBlockThreads] = at[n];
    const uint32_t marks = __ballot_sync(kWholeWarp, taken >> n & 1);
    if (marks == 0 || threadIdx.x % kWarpSize != 0) continue;
    atomicXor(segment.unmarked + (first + n * kBlockThreads) / kWarpSize, marks);
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < kIdsPerThread; ++n) {
    const uint32_t i = first + n * kBlockThreads;
    if (i >= segment.count) break;
    segment.probes[i] = tile_probes[leaders[n]];
    if (segment.list.frequencies != nullptr) segment.list.frequencies[i] = 0;
  }
}

// The sum of `value` over the block, in its first warp.
__device__ uint32_t SumOverBlock(uint32_t value) {
  constexpr int kWarps = kBlockThreads / kWarpSize;
  __shared__ uint32_t of_warps[kWarps];
  value = SumUpToLane(value);
  if (threadIdx.x % kWarpSize == kWarpSize - 1) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = 0;
#pragma unroll
  for (const uint32_t each : of_warps) value += each;
  return value;
}

// A thread's share of the marks in words [begin, end), which are at most a stretch.
__device__ uint32_t CountMarks(const ListSegment& segment, uint32_t begin, uint32_t end) {
  uint32_t count = 0;
#pragma unroll
  for (int n = 0; n < kStretchWords / kBlockThreads; ++n) {
    const uint32_t word = begin + n * kBlockThreads + threadIdx.x;
    count += word < end ? __popc(~__ldcg(segment.unmarked + word)) : 0;
  }
  return count;
}

// A block counts the marks of a stretch.
__global__ void __launch_bounds__(kBlockThreads)
    CountMarksKernel(SegmentList<ListSegment> segments) {
  const auto [segment, stretch] = segments.FindShared();
  AwaitPreviousKernel();
  const uint32_t count =
      SumOverBlock(CountMarks(segment, stretch * kStretchWords, segment.words()));
  if (threadIdx.x != 0) return;
  segment.stretch_counts[stretch] = count;
  if (stretch == 0) *segment.list.result = {};
}

// A block ranks a tile's marks, and writes the ids that have them.
__global__ void __launch_bounds__(kBlockThreads)
    WriteUniqueKernel(SegmentList<ListSegment> segments) {
  static_assert(kTileIds == kWarpSize * kWarpSize, "a warp ranks a tile's words");
  __shared__ RankedMarks ranks[kWarpSize];
  const auto [segment, tile] = segments.FindShared();
  const Deduplication& list = segment.list;
  const uint32_t first_word = tile * kWarpSize;
  const uint32_t stretch = first_word / kStretchWords;
  const uint32_t word = first_word + threadIdx.x;
  AwaitPreviousKernel();

  int64_t ids[kIdsPerThread];
#pragma unroll
  for (int n = 0; n < kIdsPerThread; ++n) {
    ids[n] = list.ids[min(tile * kTileIds + n * kBlockThreads + threadIdx.x, segment.count - 1)];
  }
  const bool has_word = threadIdx.x < kWarpSize && word < segment.words();
  const uint32_t marks = has_word ? ~__ldcg(segment.unmarked + word) : 0;
  uint32_t before = CountMarks(segment, stretch * kStretchWords, first_word);
  for (uint32_t s = threadIdx.x; s < stretch; s += kBlockThreads) {
    before += __ldcg(segment.stretch_counts + s);
  }
  before = SumOverBlock(before);
  if (threadIdx.x < kWarpSize) {
    const uint32_t up_to = before + SumUpToLane(__popc(marks));
    ranks[threadIdx.x] = {marks, up_to - __popc(marks)};
    if (has_word) segment.ranks[word] = ranks[threadIdx.x];
    if (word + 1 == segment.words()) list.result->count = static_cast<int32_t>(up_to);
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < kIdsPerThread; ++n) {
    const uint32_t i = n * kBlockThreads + threadIdx.x;
    const RankedMarks own = ranks[i / kWarpSize];
    if ((own.marks >> i % kWarpSize & 1) == 0) continue;
    list.unique.Set(own.PlaceOf(i), ids[n]);
    if (list.sought.Is(ids[n])) list.result->sought_place = own.PlaceOf(i);
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    WriteInverseKernel(SegmentList<ListSegment> segments) {
  const auto [segment, block] = segments.FindShared();
  const Deduplication& list = segment.list;
  const uint32_t first = block * kTileIds + threadIdx.x;
  AwaitPreviousKernel();

  uint32_t firsts[kIdsPerThread];
  RankedMarks ranks[kIdsPerThread];
#pragma unroll
  for (int n = 0; n < kIdsPerThread; ++n) {
    firsts[n] = __ldcg(segment.probes + min(first + n * kBlockThreads, segment.count - 1));
  }
#pragma unroll
  for (uint32_t& each : firsts) each = segment.entries[each];
#pragma unroll
  for (int n = 0; n < kIdsPerThread; ++n) ranks[n] = segment.ranks[firsts[n] / kWarpSize];
#pragma unroll
  for (int n = 0; n < kIdsPerThread; ++n) {
    const uint32_t i = first + n * kBlockThreads;
    if (i >= segment.count) break;
    const int32_t place = ranks[n].PlaceOf(firsts[n]);
    list.inverse[i] = place;
    if (list.frequencies != nullptr) atomicAdd(list.frequencies + place, 1);
  }
}

// `lists` have `count` ids.
absl::Status DeduplicateTogether(std::span<const Deduplication> lists, size_t count,
                                 absl::FunctionRef<absl::Status()> between, Queue& queue) {
  const size_t words = count / kWarpSize + lists.size();
  Layout layout;
  const auto entries = layout.Add<uint32_t>(2 * count);
  const auto unmarked = layout.Add<uint32_t>(words);
  const size_t filled_bytes = layout.bytes();
  const auto ranks = layout.Add<RankedMarks>(words);
  const auto stretch_counts = layout.Add<uint32_t>(words / kStretchWords + lists.size());
  const auto probes = layout.Add<uint32_t>(count);
  ES_ASSIGN_OR_RETURN(std::byte * scratch, queue.scratch().Reserve(layout.bytes()));
  ES_RETURN_IF_ERROR(
      ToStatus(cudaMemsetAsync(scratch, 0xFF, filled_bytes, queue.stream()), kDoing));

  std::vector<ListSegment> segments;
  size_t first = 0;
  size_t first_word = 0;
  size_t first_stretch = 0;
  for (const Deduplication& list : lists) {
    segments.push_back({list, HashSalt(), entries.In(scratch) + 2 * first,
                        unmarked.In(scratch) + first_word, ranks.In(scratch) + first_word,
                        stretch_counts.In(scratch) + first_stretch, probes.In(scratch) + first,
                        static_cast<uint32_t>(list.ids.size())});
    first += list.ids.size();
    first_word += segments.back().words();
    first_stretch += segments.back().stretches();
  }
  ES_ASSIGN_OR_RETURN(const SegmentList<ListSegment> uploaded, UploadSegments(segments, queue));
  ES_ASSIGN_OR_RETURN(
      const SegmentList<ListSegment> by_stretch,
      UploadBlocks(segments, uploaded.segments, std::mem_fn(&ListSegment::stretches), queue));
  ES_RETURN_IF_ERROR(queue.Send());
  ES_RETURN_IF_ERROR(LaunchUploaded(EnterIdsKernel, uploaded, kDoing, queue));
  ES_RETURN_IF_ERROR(
      LaunchEarly(CountMarksKernel, {by_stretch.blocks, kBlockThreads}, kDoing, queue, by_stretch));
  const Grid tiles{uploaded.blocks, kBlockThreads};
  ES_RETURN_IF_ERROR(LaunchEarly(WriteUniqueKernel, tiles, kDoing, queue, uploaded));
  const Queue::UploadsKept kept(queue);
  ES_RETURN_IF_ERROR(between());
  return LaunchEarly(WriteInverseKernel, tiles, kDoing, queue, uploaded);
}

}  // namespace

absl::Status Deduplicate(std::span<const Deduplication> lists,
                         absl::FunctionRef<absl::Status()> between, Queue& queue) {
  while (!lists.empty()) {
    size_t taken = 0;
    int64_t count = 0;
    do {
      count += lists[taken].ids.size();
    } while (++taken < lists.size() && count + lists[taken].ids.size() <= kMaxBatchSize);
    if (taken == lists.size()) return DeduplicateTogether(lists, count, between, queue);
    ES_RETURN_IF_ERROR(DeduplicateTogether(lists.first(taken), count, absl::OkStatus, queue));
    lists = lists.subspan(taken);
  }
  return between();
}

}  // namespace embedshard::kernels::cuda
