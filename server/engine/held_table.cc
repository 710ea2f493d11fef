#include "server/engine/held_table.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "server/storage/succession.h"

namespace embedshard::server {

SharedTable HeldTable::Make(const Namespace& space, const TableDefinition& definition,
                            uint64_t instance, TableLayout layout, ShardId shard, bool on_gpu,
                            const HeldTable* earlier) {
  const bool fixed = layout.IsFixed(definition, shard.count);
  const auto held = std::make_shared<HeldTable>(HeldTable{std::move(layout), fixed});
  const kernels::Placement placement = held->layout.placement;
  const bool same_cut = earlier != nullptr && earlier->layout.partitions() == placement.partitions;
  const auto add = [&](std::optional<int32_t> partition) {
    const int place = same_cut && partition ? earlier->PlaceOf(*partition) : -1;
    held->partitions.push_back(place >= 0 ? earlier->partitions[place]
                                          : std::make_shared<TablePartition>(space, definition,
                                                                             instance, placement,
                                                                             partition, on_gpu));
    if (place < 0) held->partitions.back()->set_alone(shard.count == 1);
  };
  for (int32_t partition = 0; partition < placement.partitions; ++partition) {
    if (held->layout.owners[partition] == shard.index) add(partition);
  }
  if (held->partitions.empty()) add(std::nullopt);
  return held;
}

SharedTable HeldTable::Alter(const HeldTable& earlier, const TableDefinition& definition,
                             std::optional<int64_t> step, bool on_gpu) {
  const auto held = std::make_shared<HeldTable>(earlier);
  for (std::shared_ptr<TablePartition>& partition : held->partitions) {
    const auto heir = std::make_shared<TablePartition>(
        partition->space(), definition, partition->instance(), partition->placement(),
        partition->has_rows() ? std::optional(partition->partition()) : std::nullopt, on_gpu);
    heir->set_succession(std::make_shared<Succession>(partition, *heir, step));
    partition = heir;
  }
  return held;
}

int HeldTable::PlaceOf(int32_t partition) const {
  const auto found =
      std::ranges::lower_bound(partitions, partition, {}, &TablePartition::partition);
  const bool has =
      found != partitions.end() && (*found)->has_rows() && (*found)->partition() == partition;
  return has ? static_cast<int>(found - partitions.begin()) : -1;
}

bool HeldTable::changed() const {
  return std::ranges::any_of(partitions,
                             [](const auto& own) { return own->counters().changed.load(); });
}

bool HeldTable::Has(const TablePartition& partition) const {
  return partitions[std::max(PlaceOf(partition.partition()), 0)].get() == &partition;
}

}  // namespace embedshard::server
