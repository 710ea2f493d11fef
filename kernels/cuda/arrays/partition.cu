// A stable sort by partition, then a count of the places where a partition's bag begins.
#include <algorithm>
#include <bit>
#include <vector>

#include "kernels/cuda/arrays/partition.h"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sort/running_sum.h"
#include "kernels/cuda/sort/sort.h"

namespace embedshard::kernels::cuda {
namespace {

constexpr const char* kDoing = "dividing ids among shards";

// A list takes partitions + 1 consecutive keys, the last for its padding, so one sort leaves its
// ids in its own positions. In every kernel a thread takes one id, and one partition.
struct ListSegment {
  int64_t blocks() const {
    return DivideUp(std::max<int64_t>(list.ids.size(), list.placement.partitions + 1),
                    kBlockThreads);
  }

  __device__ uint32_t count() const { return static_cast<uint32_t>(list.ids.size()); }
  __device__ uint32_t partitions() const { return list.placement.partitions; }
  __device__ uint32_t SortedPartition(uint32_t i) const { return sorted.keys[i] - first_key; }
  __device__ uint32_t SortedBag(uint32_t i) const { return bags[sorted.values[i]]; }

  // The bags that begin before sorted position i.
  __device__ uint32_t BagsBefore(uint32_t i) const {
    return i == 0 ? 0 : ranks[i - 1] - ranks[0] + 1;
  }

  Partitioning list;
  uint32_t first_key;
  Pairs unsorted;
  Pairs sorted;
  uint32_t* bags;      // Of each id.
  uint32_t* ranks;     // 1 where a partition's bag begins, and then the running sum of that.
  uint32_t* starts;    // Of each partition's ids, and of the padding.
  uint32_t* paddings;  // In each bag. Null if nobody asks, or there can be none.
};

__global__ void MakeKeysKernel(SegmentList<ListSegment> segments) {
  const auto [segment, block] = segments.Find();
  const Partitioning& list = segment.list;
  const uint32_t i = block * kBlockThreads + threadIdx.x;
  if (i >= segment.count()) return;
  uint32_t bag = i;
  if (!list.offsets.empty()) {
    bag = 0;
    for (auto span = static_cast<uint32_t>(list.offsets.size() - 1); span > 1; span -= span / 2) {
      if (list.offsets[bag + span / 2] <= i) bag += span / 2;
    }
  }
  const int64_t id = list.ids[i];
  const bool padding = !list.offsets.empty() && list.padding.Is(id);
  if (padding && segment.paddings != nullptr) atomicAdd(segment.paddings + bag, 1);
  segment.bags[i] = bag;
  segment.unsorted.keys[i] =
      segment.first_key + (padding ? segment.partitions() : list.placement.PartitionOf(id));
  segment.unsorted.values[i] = i;
}

__global__ void FindBeginningsKernel(SegmentList<ListSegment> segments) {
  const auto [segment, block] = segments.Find();
  const uint32_t i = block * kBlockThreads + threadIdx.x;
  if (i <= segment.partitions()) {
    uint32_t low = 0;
    for (uint32_t high = segment.count(); low < high;) {
      const uint32_t middle = low + (high - low) / 2;
      if (segment.SortedPartition(middle) < i) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    segment.starts[i] = low;
  }
  if (i >= segment.count()) return;
  segment.ranks[i] = i == 0 || segment.SortedPartition(i) != segment.SortedPartition(i - 1) ||
                     segment.SortedBag(i) != segment.SortedBag(i - 1);
}

__global__ void WritePartsKernel(SegmentList<ListSegment> segments) {
  const auto [segment, block] = segments.Find();
  const Partitioning& list = segment.list;
  const bool has_bags = !list.offsets.empty();
  const uint32_t i = block * kBlockThreads + threadIdx.x;
  if (i <= segment.partitions()) {
    const uint32_t bag_start = segment.BagsBefore(segment.starts[i]);
    list.id_starts[i] = static_cast<int32_t>(segment.starts[i]);
    list.bag_starts[i] = static_cast<int32_t>(bag_start);
    if (has_bags && i > 0) {
      list.sorted_offsets[bag_start + i - 1] =
          static_cast<int32_t>(segment.starts[i] - segment.starts[i - 1]);
    }
  }
  if (i >= segment.starts[segment.partitions()]) return;
  const uint32_t position = segment.sorted.values[i];
  list.sorted_ids.Set(i, list.ids[position]);
  if (list.id_weights != nullptr) list.sorted_weights[i] = list.id_weights[position];

  const uint32_t index = segment.BagsBefore(i);
  if (segment.BagsBefore(i + 1) == index) return;
  const uint32_t bag = segment.bags[position];
  list.places[index] = static_cast<int32_t>(bag);
  if (!has_bags) return;
  const uint32_t partition = segment.SortedPartition(i);
  list.sorted_offsets[index + partition] = static_cast<int32_t>(i - segment.starts[partition]);
  if (list.bag_sizes == nullptr) return;
  list.bag_sizes[index] =
      static_cast<int32_t>(list.offsets[bag + 1] - list.offsets[bag] -
                           (segment.paddings == nullptr ? 0 : segment.paddings[bag]));
}

int64_t PaddingCounts(const Partitioning& list) {
  const bool counted = !list.offsets.empty() && list.bag_sizes != nullptr && list.padding.present;
  return counted ? list.offsets.size() - 1 : 0;
}

// `lists` have `count` ids, and take `key_count` keys.
absl::Status PartitionTogether(std::span<const Partitioning> lists, uint32_t count,
                               uint32_t key_count, Queue& queue) {
  const SortRange range{.count = count, .bits = static_cast<int>(std::bit_width(key_count - 1))};
  ES_ASSIGN_OR_RETURN(const size_t sort_bytes, SortOnDeviceScratchBytes(range));
  ES_ASSIGN_OR_RETURN(const size_t sum_bytes, RunningSumScratchBytes(count));
  size_t padding_counts = 0;
  for (const Partitioning& list : lists) padding_counts += PaddingCounts(list);

  Layout layout;
  const auto id_arrays = layout.Add<uint32_t>(size_t{5} * count);
  const auto starts = layout.Add<uint32_t>(key_count);
  const auto paddings = layout.Add<uint32_t>(padding_counts);
  const size_t work_bytes = std::max(sort_bytes, sum_bytes);
  const auto work_array = layout.Add<std::byte>(work_bytes);
  ES_ASSIGN_OR_RETURN(std::byte * scratch, queue.scratch().Reserve(layout.bytes()));
  const std::span work(work_array.In(scratch), work_bytes);
  const auto id_array = [&](size_t array, size_t first = 0) {
    return id_arrays.In(scratch) + array * count + first;
  };

  std::vector<ListSegment> segments;
  size_t first = 0;
  uint32_t first_key = 0;
  uint32_t* next_paddings = paddings.In(scratch);
  for (const Partitioning& list : lists) {
    segments.push_back({.list = list,
                        .first_key = first_key,
                        .unsorted = {id_array(0, first), id_array(1, first)},
                        .sorted = {id_array(2, first), id_array(3, first)},
                        .bags = id_array(4, first),
                        .ranks = id_array(0, first),
                        .starts = starts.In(scratch) + first_key,
                        .paddings = PaddingCounts(list) == 0 ? nullptr : next_paddings});
    first += list.ids.size();
    first_key += list.placement.partitions + 1;
    next_paddings += PaddingCounts(list);
  }
  ES_ASSIGN_OR_RETURN(const SegmentList<ListSegment> uploaded, UploadSegments(segments, queue));
  ES_RETURN_IF_ERROR(queue.Send());

  const cudaStream_t stream = queue.stream();
  if (padding_counts != 0) {
    ES_RETURN_IF_ERROR(ToStatus(
        cudaMemsetAsync(paddings.In(scratch), 0, padding_counts * sizeof(uint32_t), stream),
        kDoing));
  }
  ES_RETURN_IF_ERROR(LaunchUploaded(MakeKeysKernel, uploaded, kDoing, queue));
  ES_RETURN_IF_ERROR(
      SortOnDevice({id_array(0), id_array(1)}, {id_array(2), id_array(3)}, range, work, stream));
  ES_RETURN_IF_ERROR(LaunchUploaded(FindBeginningsKernel, uploaded, kDoing, queue));
  ES_RETURN_IF_ERROR(RunningSum(id_array(0), count, work, stream));
  return LaunchUploaded(WritePartsKernel, uploaded, kDoing, queue);
}

}  // namespace

absl::Status Partition(std::span<const Partitioning> lists, Queue& queue) {
  while (!lists.empty()) {
    size_t taken = 0;
    int64_t count = 0;
    int64_t key_count = 0;
    do {
      count += lists[taken].ids.size();
      key_count += lists[taken].placement.partitions + 1;
    } while (++taken < lists.size() && count + lists[taken].ids.size() <= kMaxBatchSize &&
             key_count + lists[taken].placement.partitions < kMaxBatchSize);
    ES_RETURN_IF_ERROR(PartitionTogether(lists.first(taken), static_cast<uint32_t>(count),
                                         static_cast<uint32_t>(key_count), queue));
    lists = lists.subspan(taken);
  }
  return absl::OkStatus();
}

}  // namespace embedshard::kernels::cuda
