#include "client/routing/split.h"

#include "base/status_macros.h"

namespace embedshard::client {
namespace {

Share ShareOf(const kernels::Partitioning& list, Pooling pooling, int32_t partition) {
  const int32_t first_id = list.id_starts[partition];
  const int32_t first_bag = list.bag_starts[partition];
  const int64_t bags = list.bag_starts[partition + 1] - first_bag;
  Share share{
      .feature = {.pooling = pooling,
                  .ids = list.sorted_ids.View(first_id, list.id_starts[partition + 1] - first_id)},
      .places = {list.places + first_bag, bags}};
  if (pooling == Pooling::kNone) return share;
  share.feature.offsets = {list.sorted_offsets + first_bag + partition, bags + 1};
  if (list.sorted_weights != nullptr) share.feature.id_weights = list.sorted_weights + first_id;
  if (list.bag_sizes != nullptr) share.feature.mean_counts = list.bag_sizes + first_bag;
  return share;
}

}  // namespace

absl::Status Divide(std::span<const Divisible> lists, wire::Work& work,
                    std::vector<kernels::Loan>& memory) {
  std::vector<kernels::Partitioning> partitions;
  std::vector<Split*> splits;
  size_t start_count = 0;
  for (const auto& [table, layout, feature, split] : lists) {
    const kernels::Placement placement = layout->placement;
    *split = {feature.pooling, layout, std::vector<Share>(placement.partitions)};
    if (!split->several_partitions()) split->shares[0].feature = feature;
    if (!split->several_partitions() || feature.ids.empty()) continue;
    // Padding is dropped here, so that a bag's size is known without the shards.
    partitions.push_back({.ids = feature.ids,
                          .offsets = feature.offsets,
                          .id_weights = feature.id_weights,
                          .padding = MaybeId::Of(table->definition().padding_id),
                          .placement = placement,
                          .sorted_ids = {nullptr, feature.ids.wide()}});
    splits.push_back(split);
    start_count += 2 * (size_t{1} + placement.partitions);
  }
  if (partitions.empty()) return absl::OkStatus();

  ES_ASSIGN_OR_RETURN(std::span<int32_t> starts, work.Pinned<int32_t>(start_count));
  kernels::Carving carving;
  for (size_t i = 0; i < partitions.size(); ++i) {
    kernels::Partitioning& list = partitions[i];
    for (int32_t** array : {&list.id_starts, &list.bag_starts}) {
      *array = starts.data();
      starts = starts.subspan(list.placement.partitions + 1);
    }
    carving.Add(list.sorted_ids, list.ids.size());
    carving.Add(list.places, list.most_bags());
    if (list.id_weights != nullptr) carving.Add(list.sorted_weights, list.ids.size());
    if (!list.offsets.empty())
      carving.Add(list.sorted_offsets, list.most_bags() + list.placement.partitions);
    if (splits[i]->pooling == Pooling::kMean) carving.Add(list.bag_sizes, list.most_bags());
  }
  ES_RETURN_IF_ERROR(work.Borrow(carving, &memory));
  ES_RETURN_IF_ERROR(work.backend().Partition(partitions));
  ES_RETURN_IF_ERROR(work.backend().Wait());
  for (size_t i = 0; i < partitions.size(); ++i) {
    for (int32_t partition = 0; partition < partitions[i].placement.partitions; ++partition) {
      splits[i]->shares[partition] = ShareOf(partitions[i], splits[i]->pooling, partition);
    }
  }
  return absl::OkStatus();
}

}  // namespace embedshard::client
