// Finds the shards that make a fleet now, whatever resizes it has had.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/transport/discovery.h"
#include "client/transport/transport.h"
#include "embedshard/client/options.h"
#include "embedshard/client/shard_status.h"
#include "embedshard/v1/shard.pb.h"

namespace embedshard::client {

// Each shard of one fleet once, in their order, and all with one version of its layout.
struct Members {
  std::unique_ptr<Transport> transport;
  std::vector<ShardStatus> shards;
  Infos infos;
};

// The options' addresses may be those from before a resize.
absl::StatusOr<Members> FindMembers(const FleetOptions& options);

// For a transport that is outdated. `interrupted` is as in CallOptions.
absl::StatusOr<Members> FollowMembers(Transport& old, const FleetOptions& options,
                                      const std::function<bool()>* interrupted);

}  // namespace embedshard::client
