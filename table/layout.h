#pragma once

#include <cstdint>

#include "kernels/batch.h"
#include "kernels/placement.h"
#include "table/definition.h"

namespace embedshard {

// Of one row's weights and optimizer state.
inline int64_t BytesPerRow(const TableDefinition& definition) {
  const StateShape state = StateShapeOf(definition.optimizer.kind, definition.dim);
  return definition.dim * SizeOf(definition.dtype) +
         state.arrays * state.width * SizeOf(DType::kFloat32);
}

// kRows or kTable.
inline Sharding ResolveSharding(const TableDefinition& definition) {
  // Below this, spreading a table saves too little memory to pay for a partial sum from each shard.
  constexpr int64_t kRowwiseFromBytes = int64_t{64} << 20;
  if (definition.sharding != Sharding::kAuto) return definition.sharding;
  return definition.most_rows() * BytesPerRow(definition) >= kRowwiseFromBytes ? Sharding::kRows
                                                                               : Sharding::kTable;
}

// Where a table's ids lie in a fleet: its partitions are on consecutive shards, from `first_shard`.
struct TableLayout {
  static TableLayout Of(const TableDefinition& definition, int32_t shard_count) {
    const bool keyed = definition.keys.has_value();
    if (ResolveSharding(definition) == Sharding::kRows) return {{shard_count, keyed}, 0};
    return {{1, keyed}, kernels::OwnerOfTable(definition.name, shard_count)};
  }

  int32_t ShardOf(int64_t id) const { return first_shard + placement.PartitionOf(id); }
  bool HasPartitionOn(int32_t shard) const {
    return shard >= first_shard && shard < first_shard + placement.partitions;
  }

  kernels::Placement placement;
  int32_t first_shard = 0;
};

}  // namespace embedshard
