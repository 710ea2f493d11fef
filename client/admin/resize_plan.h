// Works out a resize or an alter, and changes nothing.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/session/session.h"
#include "embedshard/client/layout.h"
#include "embedshard/v1/resize.pb.h"

namespace embedshard::client {

struct PlannedResize {
  std::unique_ptr<Transport> everyone;  // The shards that stay, join or leave, by index.
  v1::ResizePlan plan;
  Resized result;
  bool changes = false;
};

absl::Status CheckCanBeResized(const Session& session);

// The session is on every namespace, and the result has each table's before its name, with a slash.
// INVALID_ARGUMENT unless the addresses are of servers that can make the new fleet.
absl::StatusOr<PlannedResize> PlanResize(Session& session, const ResizeOptions& options);

absl::StatusOr<PlannedResize> PlanAlter(Session& session, const TableState& table,
                                        const Alteration& change);

// Fleet::Layout.
absl::StatusOr<std::vector<TablePlacement>> DescribeLayout(const Session& session);

}  // namespace embedshard::client
