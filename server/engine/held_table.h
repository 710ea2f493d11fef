#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "server/storage/table_partition.h"
#include "table/layout.h"

namespace embedshard::server {

// A shard's place in its fleet.
struct ShardId {
  bool is_member() const { return index < count; }  // Otherwise it has left, or has yet to join.

  int32_t index = 0;
  int32_t count = 1;
};

// What one shard has of a table in one layout. It never changes: a resize replaces it.
struct HeldTable {
  // Its partitions have no memory yet, apart from those that it shares with `earlier`, which is
  // optional.
  static std::shared_ptr<const HeldTable> Make(const Namespace& space,
                                               const TableDefinition& definition, uint64_t instance,
                                               TableLayout layout, ShardId shard, bool on_gpu,
                                               const HeldTable* earlier = nullptr);

  // Its partitions take the memory of those of `earlier` when the layout is committed.
  static std::shared_ptr<const HeldTable> Alter(const HeldTable& earlier,
                                                const TableDefinition& definition,
                                                std::optional<int64_t> step, bool on_gpu);

  // It stands for the whole table, as in the record of writers.
  const std::shared_ptr<TablePartition>& first() const { return partitions[0]; }
  // Its place in `partitions`, or -1.
  int PlaceOf(int32_t partition) const;
  bool Has(const TablePartition& partition) const;
  bool changed() const;  // As in TableInfo.

  TableLayout layout;
  bool fixed = true;  // That is the fixed layout.
  // In order. If the shard has none, there is one with no rows, which counts the table's steps.
  std::vector<std::shared_ptr<TablePartition>> partitions;
};

using SharedTable = std::shared_ptr<const HeldTable>;

}  // namespace embedshard::server
