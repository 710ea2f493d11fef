// What a table is, as clients ask for it and shards keep it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kernels/initializer.h"
#include "kernels/optimizer.h"
#include "kernels/views.h"

namespace embedshard {

enum class Sharding : uint8_t {
  kAuto,   // As the planner finds best. It is stored as kRows from 64 MiB, else as kTable.
  kRows,   // Every shard holds an equal share of the rows.
  kTable,  // One shard, chosen by the table's name, holds them all.
};

// What an update does that would take a keyed table past its capacity.
enum class WhenFull : uint8_t {
  kRefuse,              // It fails with RESOURCE_EXHAUSTED, and changes no shard.
  kEvictLeastRecent,    // Afterwards, the rows go that were updated longest ago.
  kEvictLeastFrequent,  // Those go that the fewest updates have named; its own go last.
};

// Makes any 64-bit value an id. An id without a row reads as its initial value.
struct Keys {
  bool operator==(const Keys&) const = default;

  int64_t capacity = 0;  // In rows.
  WhenFull when_full = WhenFull::kRefuse;
  int64_t admit_after = 1;        // An id gets its row in the update that is this many to name it.
  int64_t time_to_live = 0;       // A row goes after this many updates without it. 0 means never.
  bool unknown_as_zeros = false;  // An id without a row reads as zeros, as it does in serving.
};

struct TableDefinition {
  bool operator==(const TableDefinition&) const = default;

  std::string name;  // 1 to 255 printable ASCII characters.
  int64_t rows = 0;  // Ids are in [0, rows). 0 with `keys`.
  int64_t dim = 0;   // 1 to 4,096.
  Optimizer optimizer;
  DType dtype = DType::kFloat32;      // Of the weights. Optimizer state is always float32.
  std::optional<int64_t> padding_id;  // Left out of bags, and never updated.
  Sharding sharding = Sharding::kAuto;
  Initializer init;
  uint64_t seed = 0;  // With the name, fixes the initial values and stochastic rounding.
  std::optional<Keys> keys;
  // The GPU memory, over all shards, for the rows in recent use; the rest wait in host memory.
  std::optional<int64_t> gpu_budget_bytes;

  int64_t most_rows() const { return keys ? keys->capacity : rows; }
  // True if an update could fit one shard and not another.
  bool may_refuse() const { return keys && keys->when_full == WhenFull::kRefuse; }
};

// What Table::Alter changes. All that is left unset stays.
struct Alteration {
  std::optional<int64_t> rows;  // At least as many as now.
  std::optional<int64_t> capacity;
  std::optional<Optimizer> optimizer;  // The state of another kind starts afresh.
  std::optional<WhenFull> when_full;
  std::optional<int64_t> time_to_live;
  std::optional<bool> unknown_as_zeros;
  std::optional<std::optional<int64_t>> gpu_budget_bytes;  // Set to nothing, it lifts the budget.
  std::optional<int64_t> step;  // The updates that the table counts as having had: Adam's t.
};

// The names that messages and the command line use, such as "bfloat16" and "rowwise_adagrad".
const char* NameOf(DType dtype);
const char* NameOf(Sharding sharding);
const char* NameOf(WhenFull when_full);
const char* NameOf(Optimizer::Kind kind);
const char* NameOf(Optimizer::Decay decay);

}  // namespace embedshard
