// Decides how tables are cut into partitions, and which shard holds each. docs/resizing.md gives
// the rules. The same arguments give the same plan. What cannot fit is RESOURCE_EXHAUSTED, with
// the sizes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "table/definition.h"
#include "table/footprint.h"
#include "table/layout.h"

namespace embedshard {

// The share of a shard's memory that tables may take, unless they fit in no other way. The rest is
// for batches.
inline constexpr double kShareForTables = 0.85;

// A shard's memory.
struct Room {
  Bytes Share(double share) const {
    const auto of = [&](int64_t bytes) {
      return static_cast<int64_t>(share * static_cast<double>(bytes));
    };
    return {of(total.device), of(total.host)};
  }

  bool on_gpu = false;
  Bytes total;
  Bytes free;
};

// What a partition is asked for in a second: ids, and the rows that go with them either way.
struct Traffic {
  double BytesOf(const TableDefinition& table) const {
    return ids * (table.keys ? 8 : 4) + rows * static_cast<double>(table.dim) * 4;
  }

  double ids = 0;
  double rows = 0;
};

struct PlacedTable {
  TableDefinition definition;
  TableLayout layout;
  std::vector<Traffic> traffic;  // Of each partition. Only a resize reads this and the next.
  int64_t rows = 0;              // In use, over all partitions.
};

// For a table with Sharding::kAuto.
absl::StatusOr<TableLayout> PlanNewTable(const TableDefinition& definition,
                                         std::span<const PlacedTable> others,
                                         std::span<const Room> rooms);

// For tables as a fleet of `saved_shards` has saved them, and shards that are emptied first. If
// some cannot fit, the shards will say so.
std::vector<TableLayout> PlanRestore(std::span<const PlacedTable> saved, int saved_shards,
                                     std::span<const Room> rooms);

}  // namespace embedshard
