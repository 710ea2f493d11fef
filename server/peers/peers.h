#pragma once

#include "absl/status/statusor.h"
#include "server/engine/held_table.h"
#include "server/replication/options.h"

namespace embedshard::server {

// Reads the addresses and the credentials. It connects to nothing yet.
absl::StatusOr<ReplicaOptions> OpenPeers(const PeerSettings& settings, ShardId shard);

// How a shard calls the fleet's other shards in a resize: as a client, with the first token of this
// file if there is one.
Dial DialShards(const PeerSettings& settings, const std::string& token_file);

}  // namespace embedshard::server
