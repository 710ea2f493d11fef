#pragma once

#include "absl/status/statusor.h"
#include "server/replication/options.h"
#include "server/storage/table_partition.h"

namespace embedshard::server {

// Reads the addresses and the credentials. It connects to nothing yet.
absl::StatusOr<ReplicaOptions> OpenPeers(const PeerSettings& settings, ShardId shard);

}  // namespace embedshard::server
