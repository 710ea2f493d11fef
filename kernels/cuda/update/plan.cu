#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sort/pair_sort.h"
#include "kernels/cuda/sums/bags.cuh"
#include "kernels/cuda/sums/count_bags.cuh"
#include "kernels/cuda/update/plan.h"

namespace embedshard::kernels::cuda {
namespace {

constexpr int kPairsPerThread = 4;

struct PairsSegment {
  int64_t blocks() const { return DivideUp(bags.id_count, kBlockThreads * kPairsPerThread); }

  Bags bags;
  uint2* pairs;
  uint32_t* bag_of_position;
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
    segment.pairs[position] = {ids[n],
                               segment.first_term + (segment.term_is_position ? position : bag)};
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

// Whether a table's terms follow from its ids' positions by a division. The sort then reads the ids
// themselves, and nothing need make their pairs.
bool HasEvenTerms(const Batch& batch, const SortedPlan::Table& table) {
  if (table.features.size() != 1) return false;
  const Feature& feature = batch.features[table.features[0]];
  return Bags(feature, batch.tables[feature.table]).offsets == nullptr;
}

}  // namespace

absl::Status MakePlan(const Batch& batch, SortedPlan& plan, Queue& queue) {
  ES_ASSIGN_OR_RETURN(const uint32_t pairs, NumberPairs(batch, plan));
  if (pairs == 0) return absl::OkStatus();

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
  const auto sorted = kept.Add<uint2>(pairs);
  const auto side_array = kept.Add<uint32_t>(side_total);
  ES_ASSIGN_OR_RETURN(std::byte * memory, plan.memory.Reserve(kept.bytes()));
  plan.pairs = sorted.In(memory);

  // What only the sort needs.
  std::vector<SortList> lists;
  lists.reserve(plan.tables.size());
  size_t pairs_to_make = 0;
  for (size_t t = 0; t < plan.tables.size(); ++t) {
    const SortedPlan::Table& table = plan.tables[t];
    if (table.pairs == 0) continue;
    lists.push_back({.to = sorted.In(memory) + table.first_pair,
                     .count = table.pairs,
                     .keys = static_cast<uint32_t>(batch.tables[t].weights.rows)});
    if (!HasEvenTerms(batch, table)) pairs_to_make += table.pairs;
  }
  Layout passing;
  const auto unsorted = passing.Add<uint2>(pairs_to_make);
  const auto sort_scratch = passing.Add<std::byte>(SortPairsScratchBytes(lists, queue));
  ES_ASSIGN_OR_RETURN(std::byte * scratch, queue.scratch().Reserve(passing.bytes()));

  std::vector<PairsSegment> pair_segments;
  std::vector<CountSegment> count_segments;
  uint2* next_pair = unsorted.In(scratch);
  uint32_t* next_side = side_array.In(memory);
  auto next_list = lists.begin();
  for (size_t t = 0; t < plan.tables.size(); ++t) {
    if (plan.tables[t].pairs == 0) continue;
    PairSource& source = next_list++->from;
    source = PairSource::Stored(next_pair);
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
      if (HasEvenTerms(batch, plan.tables[t])) {
        source =
            PairSource::Numbered(batch.features[f].ids, planned.term_is_position ? 1 : bags.length);
      } else {
        pair_segments.push_back(
            {bags, next_pair, bag_of_position, planned.first_term, planned.term_is_position});
        next_pair += bags.id_count;
      }
    }
  }

  ES_RETURN_IF_ERROR(CountBags(count_segments, queue));
  ES_RETURN_IF_ERROR(LaunchSegments(MakePairsKernel, pair_segments, "pairing ids", queue));
  return SortPairs(lists, sort_scratch.In(scratch), queue);
}

}  // namespace embedshard::kernels::cuda
