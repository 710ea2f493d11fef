#include <algorithm>
#include <array>
#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <vector>

#include "kernels/cuda/deduplicate.h"
#include "kernels/cuda/jobs.cuh"
#include "kernels/cuda/running_sum.h"

namespace embedshard::kernels::cuda {
namespace {

// Lists take consecutive ranges of keys, so one sort leaves each list's ids in its own positions.
// In every kernel a thread takes one id.
struct ListJob {
  // An empty list still needs a thread, to write its count.
  int64_t blocks() const { return std::max<int64_t>(DivideUp(list.ids.size(), kBlockThreads), 1); }

  Deduplication list;
  uint64_t first_key;
  uint64_t* keys;
  uint32_t* positions;
  const uint32_t* ranks;  // How many distinct keys there are, over all lists, up to each position.
};

__global__ void MakeKeysKernel(JobList<ListJob> list) {
  const auto [job, block] = list.Find();
  const uint32_t i = block * kBlockThreads + threadIdx.x;
  if (i >= job.list.ids.size()) return;
  job.keys[i] = job.first_key + job.list.ids[i];
  job.positions[i] = i;
}

__global__ void MarkFirstsKernel(const uint64_t* keys, uint32_t count, uint32_t* firsts) {
  const uint32_t i = blockIdx.x * kBlockThreads + threadIdx.x;
  if (i < count) firsts[i] = i == 0 || keys[i] != keys[i - 1];
}

__global__ void WriteUniqueKernel(JobList<ListJob> list) {
  const auto [job, block] = list.Find();
  const uint32_t i = block * kBlockThreads + threadIdx.x;
  const auto count = static_cast<uint32_t>(job.list.ids.size());
  if (i == 0) *job.list.unique_count = count == 0 ? 0 : job.ranks[count - 1] - job.ranks[0] + 1;
  if (i >= count) return;
  const uint32_t rank = job.ranks[i];
  const uint32_t index = rank - job.ranks[0];
  job.list.inverse[job.positions[i]] = static_cast<int32_t>(index);
  if (i + 1 < count && job.ranks[i + 1] == rank) return;
  job.list.unique.Set(index, static_cast<int64_t>(job.keys[i] - job.first_key));
  if (job.list.frequencies == nullptr) return;

  // The last of a run measures it, in doubling and then halving steps.
  uint32_t length = 1;
  while (2 * length <= i + 1 && job.ranks[i + 1 - 2 * length] == rank) length *= 2;
  for (uint32_t step = length / 2; step > 0; step /= 2) {
    if (length + step <= i + 1 && job.ranks[i + 1 - length - step] == rank) length += step;
  }
  job.list.frequencies[index] = static_cast<int32_t>(length);
}

// `lists` have `count` ids, and limits that add up to `key_count`.
absl::Status DeduplicateTogether(std::span<const Deduplication> lists, uint32_t count,
                                 uint64_t key_count, Queue& queue) {
  constexpr const char* kDoing = "removing repeated ids";
  const cudaStream_t stream = queue.stream();
  const int bits = static_cast<int>(std::bit_width((key_count - 1) | 1));
  cub::DoubleBuffer<uint64_t> keys;
  cub::DoubleBuffer<uint32_t> positions;
  const auto sort = [&](void* work, size_t& bytes) {
    return ToStatus(
        cub::DeviceRadixSort::SortPairs(work, bytes, keys, positions, count, 0, bits, stream),
        kDoing);
  };

  size_t sort_bytes = 0;
  ES_RETURN_IF_ERROR(sort(nullptr, sort_bytes));
  ES_ASSIGN_OR_RETURN(const size_t scan_bytes, RunningSumScratchBytes(count));
  Layout layout;
  const std::array key_arrays{layout.Add<uint64_t>(count), layout.Add<uint64_t>(count)};
  const std::array position_arrays{layout.Add<uint32_t>(count), layout.Add<uint32_t>(count)};
  const auto work = layout.Add<std::byte>(std::max(sort_bytes, scan_bytes));
  ES_ASSIGN_OR_RETURN(std::byte * scratch, queue.scratch().Reserve(layout.bytes()));
  keys = {key_arrays[0].In(scratch), key_arrays[1].In(scratch)};
  positions = {position_arrays[0].In(scratch), position_arrays[1].In(scratch)};

  const auto jobs = [&] {
    std::vector<ListJob> made;
    uint64_t first_key = 0;
    int64_t first = 0;
    for (const Deduplication& list : lists) {
      made.push_back({list, first_key, keys.Current() + first, positions.Current() + first,
                      positions.Alternate() + first});
      first_key += list.id_limit;
      first += list.ids.size();
    }
    return made;
  };
  if (count != 0) {
    ES_RETURN_IF_ERROR(LaunchJobs(MakeKeysKernel, jobs(), kDoing, queue));
    ES_RETURN_IF_ERROR(sort(work.In(scratch), sort_bytes));
    uint32_t* const ranks = positions.Alternate();
    MarkFirstsKernel<<<DivideUp(count, kBlockThreads), kBlockThreads, 0, stream>>>(keys.Current(),
                                                                                   count, ranks);
    ES_RETURN_IF_ERROR(Launched(kDoing));
    ES_RETURN_IF_ERROR(RunningSum(ranks, count, {work.In(scratch), scan_bytes}, stream));
  }
  return LaunchJobs(WriteUniqueKernel, jobs(), kDoing, queue);
}

}  // namespace

absl::Status Deduplicate(std::span<const Deduplication> lists, Queue& queue) {
  while (!lists.empty()) {
    size_t taken = 0;
    int64_t count = 0;
    uint64_t key_count = 0;
    do {
      count += lists[taken].ids.size();
      key_count += lists[taken].id_limit;
    } while (++taken < lists.size() && count + lists[taken].ids.size() <= kMaxBatchSize &&
             static_cast<uint64_t>(lists[taken].id_limit) <= ~key_count);
    ES_RETURN_IF_ERROR(
        DeduplicateTogether(lists.first(taken), static_cast<uint32_t>(count), key_count, queue));
    lists = lists.subspan(taken);
  }
  return absl::OkStatus();
}

}  // namespace embedshard::kernels::cuda
