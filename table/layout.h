#pragma once

#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "kernels/batch.h"
#include "kernels/rules/placement.h"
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

inline constexpr int32_t kMostPartitions = 1 << 16;

// How a table is cut into partitions, and which shard holds each.
struct TableLayout {
  // The *fixed* layout, which needs no plan, and is the only one that release 0.1.0 knows.
  static TableLayout Of(const TableDefinition& definition, int32_t shard_count) {
    const bool keyed = definition.keys.has_value();
    if (ResolveSharding(definition) == Sharding::kTable) {
      return {{1, keyed}, {kernels::OwnerOfTable(definition.name, shard_count)}};
    }
    TableLayout layout{{shard_count, keyed}, std::vector<int32_t>(shard_count)};
    std::iota(layout.owners.begin(), layout.owners.end(), 0);
    return layout;
  }

  int32_t partitions() const { return placement.partitions; }
  int32_t ShardOf(int64_t id) const { return owners[placement.PartitionOf(id)]; }
  bool IsFixed(const TableDefinition& definition, int32_t shard_count) const {
    return owners == Of(definition, shard_count).owners;
  }

  kernels::Placement placement;
  std::vector<int32_t> owners;  // Of each partition.
  // Why the planner has chosen it. Empty for a table that is tied to the fixed layout.
  std::string reason;
};

}  // namespace embedshard
