// What shards say of themselves. This works on a fleet that is partly down.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/client/options.h"

namespace embedshard {

// What one shard has of a namespace.
struct NamespaceInfo {
  std::string name;  // Empty for the default one.
  int64_t tables = 0;
  int64_t table_bytes = 0;
  int64_t host_table_bytes = 0;
  std::string needs_restore;
};

// Its tables, epoch and checkpoints are those of the client's namespace.
struct ShardInfo {
  int index = 0;
  int count = 0;  // Of the shards in its fleet.
  std::string version;
  std::string device;       // "cpu" or "cuda:N".
  std::string description;  // The hardware's name.
  int64_t total_bytes = 0;  // Of the device.
  int64_t free_bytes = 0;
  int64_t tables = 0;
  int64_t table_bytes = 0;

  // shard.proto's ShardInfo describes the rest.
  int64_t max_message_bytes = 0;
  int64_t max_update_bytes = 0;
  int64_t max_update_ids = 0;
  uint64_t epoch = 0;
  bool restored = false;
  std::string needs_restore;
  bool paused = false;
  int64_t last_checkpoint_time = 0;
  std::string sharing_socket;
  std::string gpu_uuid;
  uint64_t fleet = 0;
  std::vector<uint64_t> runs;
  bool saving = false;
  std::vector<NamespaceInfo> namespaces;  // All that have tables, or have lost them.
};

// One copy of a shard that has replicas.
struct CopyInfo {
  // kChanging is a primary that does not serve at the moment.
  enum class Role : uint8_t { kWaiting, kFilling, kBackup, kChanging, kPrimary };

  int replica = 0;
  Role role = Role::kWaiting;
  int64_t term = 0;
  bool in_step = false;  // It is the primary, or a backup that the primary lists.
  int64_t lag_entries = 0;
  std::string problem;  // What keeps it from its work, if anything does.
};
const char* NameOf(CopyInfo::Role role);

struct CopyStatus {
  std::string address;
  absl::StatusOr<CopyInfo> info;
};

struct ShardStatus {
  std::string address;
  absl::StatusOr<ShardInfo> info;
};

// Asks each address once, without waiting for shards to start. Fails only on bad options,
// or if the fleet's size has to be asked of a shard that does not answer.
absl::StatusOr<std::vector<ShardStatus>> ProbeShards(const FleetOptions& options);
// The same for each shard's copies. A shard with only one address has none.
absl::StatusOr<std::vector<std::vector<CopyStatus>>> ProbeCopies(const FleetOptions& options);

}  // namespace embedshard
