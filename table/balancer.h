// Plans a resize. docs/resizing.md gives the rules.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "table/planner.h"

namespace embedshard {

// Where the tables go in a fleet with these shards, which keep their indices. With no traffic, it
// evens out memory if `even_out`, and otherwise moves only what has no place. RESOURCE_EXHAUSTED
// gives the sizes.
absl::StatusOr<std::vector<TableLayout>> PlanResize(std::span<const PlacedTable> tables,
                                                    std::span<const Room> rooms, bool even_out);

}  // namespace embedshard
