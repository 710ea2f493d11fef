#pragma once

#include <cstdint>

#include "kernels/placement.h"
#include "proto/table_definition.h"

namespace embedshard {

// Where a table's ids lie in a fleet: its parts are on consecutive shards, from `first_shard`.
struct TableLayout {
  static TableLayout Of(const TableDefinition& definition, int32_t shard_count) {
    const bool keyed = definition.keys.has_value();
    if (ResolveSharding(definition) == Sharding::kRows) return {{shard_count, keyed}, 0};
    return {{1, keyed}, kernels::OwnerOfTable(definition.name, shard_count)};
  }

  int32_t ShardOf(int64_t id) const { return first_shard + placement.PartOf(id); }
  bool HasPartOn(int32_t shard) const {
    return shard >= first_shard && shard < first_shard + placement.parts;
  }

  kernels::Placement placement;
  int32_t first_shard = 0;
};

}  // namespace embedshard
