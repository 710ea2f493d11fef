// Leads the shards through a resize or an alter. docs/resizing.md gives the steps.
#pragma once

#include "absl/status/statusor.h"
#include "client/session/connection.h"
#include "embedshard/client/layout.h"

namespace embedshard::client {

absl::StatusOr<Resized> Resize(Connection& connection, const ResizeOptions& options);
absl::Status Alter(const TableState& table, const Alteration& change);

}  // namespace embedshard::client
