// What the planner needs to know of a fleet.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/session/session.h"
#include "client/transport/discovery.h"
#include "embedshard/client/layout.h"
#include "table/planner.h"

namespace embedshard::client {

struct Census {
  std::vector<PlacedTable> tables;  // Sorted by name.
  std::vector<uint64_t> instances;  // This and the next two have one for each of those.
  std::vector<std::string> spaces;
  std::vector<std::vector<PartitionStatus>> partitions;
};

// With `only_layouts`, it asks only shard 0, and the sizes and the traffic mean nothing. Otherwise
// it is ABORTED unless all shards have the same tables.
absl::StatusOr<Census> TakeCensus(const Session& session, bool only_layouts = false);

// What other namespaces have is left out of their memory.
std::vector<Room> RoomsOf(const Infos& infos);
absl::StatusOr<Infos> AskInfos(Transport& transport, const FleetOptions& options);

}  // namespace embedshard::client
