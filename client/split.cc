#include "client/split.h"

#include "kernels/status_macros.h"

namespace embedshard::client {
namespace {

Share ShareOf(const kernels::Partitioning& list, Pooling pooling, int32_t part) {
  const int32_t first_id = list.id_starts[part];
  const int32_t first_bag = list.bag_starts[part];
  const int64_t bags = list.bag_starts[part + 1] - first_bag;
  Share share{.feature = {.pooling = pooling,
                          .ids = list.part_ids.View(first_id, list.id_starts[part + 1] - first_id)},
              .places = {list.places + first_bag, bags}};
  if (pooling == Pooling::kNone) return share;
  share.feature.offsets = {list.part_offsets + first_bag + part, bags + 1};
  if (list.part_weights != nullptr) share.feature.id_weights = list.part_weights + first_id;
  if (list.bag_sizes != nullptr) share.feature.mean_counts = list.bag_sizes + first_bag;
  return share;
}

}  // namespace

absl::Status Divide(std::span<const Divisible> lists, wire::Work& work,
                    std::vector<kernels::Loan>& memory) {
  std::vector<kernels::Partitioning> partitions;
  std::vector<Split*> splits;
  size_t start_count = 0;
  for (const auto& [table, feature, split] : lists) {
    const kernels::Placement placement = table->layout.placement;
    *split = {feature.pooling, placement.parts > 1, std::vector<Share>(table->shard_count)};
    if (!split->several_parts) split->shares[table->layout.first_shard].feature = feature;
    if (!split->several_parts || feature.ids.empty()) continue;
    // Padding is dropped here, so that a bag's size is known without the shards.
    partitions.push_back({.ids = feature.ids,
                          .offsets = feature.offsets,
                          .id_weights = feature.id_weights,
                          .padding = MaybeId::Of(table->definition.padding_id),
                          .placement = placement,
                          .part_ids = {nullptr, feature.ids.wide()}});
    splits.push_back(split);
    start_count += 2 * (size_t{1} + placement.parts);
  }
  if (partitions.empty()) return absl::OkStatus();

  ES_ASSIGN_OR_RETURN(std::span<int32_t> starts, work.Staged<int32_t>(start_count));
  kernels::Carving carving;
  for (size_t i = 0; i < partitions.size(); ++i) {
    kernels::Partitioning& list = partitions[i];
    for (int32_t** array : {&list.id_starts, &list.bag_starts}) {
      *array = starts.data();
      starts = starts.subspan(list.placement.parts + 1);
    }
    carving.Add(list.part_ids, list.ids.size());
    carving.Add(list.places, list.most_bags());
    if (list.id_weights != nullptr) carving.Add(list.part_weights, list.ids.size());
    if (!list.offsets.empty())
      carving.Add(list.part_offsets, list.most_bags() + list.placement.parts);
    if (splits[i]->pooling == Pooling::kMean) carving.Add(list.bag_sizes, list.most_bags());
  }
  ES_RETURN_IF_ERROR(work.Borrow(carving, &memory));
  ES_RETURN_IF_ERROR(work.backend().Partition(partitions));
  ES_RETURN_IF_ERROR(work.backend().Wait());
  for (size_t i = 0; i < partitions.size(); ++i) {
    for (int32_t part = 0; part < partitions[i].placement.parts; ++part) {
      splits[i]->shares[part] = ShareOf(partitions[i], splits[i]->pooling, part);
    }
  }
  return absl::OkStatus();
}

}  // namespace embedshard::client
