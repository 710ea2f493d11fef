// Works out a resize, and changes nothing.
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

// INVALID_ARGUMENT unless the addresses are of servers that can make the new fleet.
absl::StatusOr<PlannedResize> PlanResize(Session& session, const ResizeOptions& options);

// Fleet::Layout.
absl::StatusOr<std::vector<TablePlacement>> DescribeLayout(const Session& session);

}  // namespace embedshard::client
