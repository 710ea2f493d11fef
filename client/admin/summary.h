#pragma once

#include "absl/status/statusor.h"
#include "client/session/table_state.h"
#include "embedshard/client/table.h"

namespace embedshard::client {

// Table::Inspect.
absl::StatusOr<TableSummary> Summarize(const TableState& table);

}  // namespace embedshard::client
