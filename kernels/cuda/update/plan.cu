#include <algorithm>
#include <bit>

#include "absl/strings/str_format.h"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sort/sort.h"
#include "kernels/cuda/sums/bags.cuh"
#include "kernels/cuda/sums/count_bags.cuh"
#include "kernels/cuda/update/plan.h"

namespace embedshard::kernels::cuda {
namespace {

constexpr int kPairsPerThread = 4;

struct PairsSegment {
  int64_t blocks() const { return DivideUp(bags.id_count, kBlockThreads * kPairsPerThread); }

  Bags bags;
  Pairs pairs;
  uint32_t* bag_of_position;
  uint32_t first_key;
  uint32_t first_term;
  bool term_is_position;
};

// A thread makes the pairs of a few ids, a block's width apart.
__global__ void MakePairsKernel(SegmentList<PairsSegment> list) {
  const auto found = list.Find();
  const PairsSegment segment = found.segment;
  const uint32_t first = found.block * kBlockThreads * kPairsPerThread + threadIdx.x;
  AwaitPreviousKernel();
  uint32_t ids[kPairsPerThread];
#pragma unroll
  for (int n = 0; n < kPairsPerThread; ++n) {
    ids[n] = segment.bags.Id(min(first + n * kBlockThreads, segment.bags.id_count - 1));
  }
#pragma unroll
  for (int n = 0; n < kPairsPerThread; ++n) {
    const uint32_t position = first + n * kBlockThreads;
    if (position >= segment.bags.id_count) return;
    const uint32_t bag = segment.bags.BagOf(position);
    segment.pairs.keys[position] = segment.first_key + ids[n];
    segment.pairs.values[position] =
        segment.first_term + (segment.term_is_position ? position : bag);
    if (segment.bag_of_position != nullptr) segment.bag_of_position[position] = bag;
  }
}

// Groups the features by table and numbers their pairs and terms. Returns the number of pairs.
absl::StatusOr<uint32_t> NumberPairs(const Batch& batch, SortedPlan& plan) {
  plan.tables.resize(batch.tables.size());
  for (SortedPlan::Table& table : plan.tables) table.features.clear();
  plan.features.assign(batch.features.size(), {});
  int64_t ids = 0;
  int64_t bags = 0;
  for (size_t f = 0; f < batch.features.size(); ++f) {
    const Feature& feature = batch.features[f];
    if (feature.ids.empty()) continue;
    plan.tables[feature.table].features.push_back(static_cast<int32_t>(f));
    ids += feature.ids.size();
    bags += feature.outputs();
  }
  if (std::max(ids, bags) > kMaxBatchSize) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "got %d ids in %d bags, want at most %d of each in a batch", ids, bags, kMaxBatchSize));
  }

  uint32_t pairs = 0;
  for (SortedPlan::Table& table : plan.tables) {
    table.first_pair = pairs;
    table.first_key = 0;
    uint32_t terms = 0;
    for (const int32_t f : table.features) {
      const Feature& feature = batch.features[f];
      const bool by_position =
          IdFactors(feature).weights != nullptr || feature.pooling == Pooling::kMax;
      plan.features[f] = {.first_term = terms, .term_is_position = by_position};
      terms += static_cast<uint32_t>(by_position ? feature.ids.size() : feature.outputs());
      pairs += static_cast<uint32_t>(feature.ids.size());
    }
    table.pairs = pairs - table.first_pair;
  }
  return pairs;
}

// Divides the pairs into the ranges to sort. With `merge`, tables share a range, and take
// consecutive keys in it, for as long as those fit 32 bits.
std::vector<SortRange> DivideIntoRanges(const Batch& batch, bool merge, SortedPlan& plan) {
  std::vector<SortRange> ranges;
  int64_t keys = 0;
  for (size_t t = 0; t < plan.tables.size(); ++t) {
    SortedPlan::Table& table = plan.tables[t];
    if (table.pairs == 0) continue;
    const int64_t rows = batch.tables[t].weights.rows;
    if (ranges.empty() || !merge || keys + rows > kMaxRows) {
      ranges.push_back({.first = table.first_pair});
      keys = 0;
    }
    table.first_key = static_cast<uint32_t>(keys);
    keys += rows;
    ranges.back().count += table.pairs;
    ranges.back().bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(keys - 1) | 1));
  }
  return ranges;
}

}  // namespace

absl::Status MakePlan(const Batch& batch, SortedPlan& plan, Queue& queue) {
  ES_ASSIGN_OR_RETURN(const uint32_t pairs, NumberPairs(batch, plan));
  if (pairs == 0) return absl::OkStatus();
  const bool in_blocks = std::ranges::all_of(
      plan.tables, [](const SortedPlan::Table& table) { return table.pairs <= kLongestBlockSort; });
  const std::vector<SortRange> ranges = DivideIntoRanges(batch, !in_blocks, plan);

  // What the plan keeps: the sorted pairs, and for some features a value for each id or each bag.
  const auto side_values = [&](size_t f) -> uint32_t {
    const Feature& feature = batch.features[f];
    if (feature.ids.empty()) return 0;
    const Bags bags(feature, batch.tables[feature.table]);
    if (IdFactors(feature).NeedsCounts(bags)) return bags.count;
    return plan.features[f].term_is_position && bags.offsets != nullptr ? bags.id_count : 0;
  };
  size_t side_total = 0;
  for (size_t f = 0; f < batch.features.size(); ++f) side_total += side_values(f);
  Layout kept;
  const auto sorted_keys = kept.Add<uint32_t>(pairs);
  const auto sorted_terms = kept.Add<uint32_t>(pairs);
  const auto side_array = kept.Add<uint32_t>(side_total);
  ES_ASSIGN_OR_RETURN(std::byte * memory, plan.memory.Reserve(kept.bytes()));
  const Pairs sorted{sorted_keys.In(memory), sorted_terms.In(memory)};
  plan.keys = sorted.keys;
  plan.terms = sorted.values;

  // What only the sort needs.
  size_t sort_bytes = 0;
  for (size_t r = 0; !in_blocks && r < ranges.size(); ++r) {
    ES_ASSIGN_OR_RETURN(const size_t bytes, SortOnDeviceScratchBytes(ranges[r]));
    sort_bytes = std::max(sort_bytes, bytes);
  }
  Layout passing;
  const auto unsorted_keys = passing.Add<uint32_t>(pairs);
  const auto unsorted_terms = passing.Add<uint32_t>(pairs);
  const auto sort_scratch = passing.Add<std::byte>(sort_bytes);
  ES_ASSIGN_OR_RETURN(std::byte * scratch, queue.scratch().Reserve(passing.bytes()));
  const Pairs unsorted{unsorted_keys.In(scratch), unsorted_terms.In(scratch)};

  std::vector<PairsSegment> pair_segments;
  std::vector<CountSegment> count_segments;
  Pairs next = unsorted;
  uint32_t* next_side = side_array.In(memory);
  for (size_t t = 0; t < plan.tables.size(); ++t) {
    for (const int32_t f : plan.tables[t].features) {
      const Bags bags(batch.features[f], batch.tables[t]);
      SortedPlan::Feature& planned = plan.features[f];
      uint32_t* const side = side_values(f) == 0 ? nullptr : next_side;
      next_side += side_values(f);
      uint32_t* const bag_of_position = planned.term_is_position ? side : nullptr;
      planned.bag_of_position = bag_of_position;
      planned.mean_counts = batch.features[f].mean_counts;
      if (side != nullptr && !planned.term_is_position) {
        count_segments.push_back({bags, reinterpret_cast<int32_t*>(side)});
        planned.mean_counts = count_segments.back().counts;
      }
      pair_segments.push_back({bags, next, bag_of_position, plan.tables[t].first_key,
                               planned.first_term, planned.term_is_position});
      next = {next.keys + bags.id_count, next.values + bags.id_count};
    }
  }

  ES_ASSIGN_OR_RETURN(const SortRange* staged_ranges, queue.Stage<SortRange>(ranges));
  ES_RETURN_IF_ERROR(CountBags(count_segments, queue));
  ES_RETURN_IF_ERROR(LaunchSegments(MakePairsKernel, pair_segments, "pairing ids", queue));
  if (in_blocks) return SortInBlocks(unsorted, sorted, ranges, staged_ranges, queue);
  for (const SortRange& range : ranges) {
    ES_RETURN_IF_ERROR(SortOnDevice(unsorted, sorted, range, {sort_scratch.In(scratch), sort_bytes},
                                    queue.stream()));
  }
  return absl::OkStatus();
}

}  // namespace embedshard::kernels::cuda
