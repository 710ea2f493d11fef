// Compares what a fleet's shards hold, without pausing or changing any.
#pragma once

#include <chrono>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "embedshard/client/options.h"
#include "embedshard/client/shard_status.h"

namespace embedshard::v1 {
class CheckpointInfo;
}  // namespace embedshard::v1

namespace embedshard::client {

class Transport;

// Names a checkpoint that is damaged, and says how.
std::string DamageText(const v1::CheckpointInfo& info);

// For shards that have passed CheckFleet and CheckHoldsAllUpdates. Fails, with every cause, unless
// they share a directory, have the same tables and updates, and can be saved and restored. Shards
// that train differ for moments, so a difference counts only if it outlasts `options.timeout`.
absl::Status AuditFleet(const FleetOptions& options, std::span<const ShardStatus> shards);

// FAILED_PRECONDITION unless all of these have one checkpoint directory, or none has any.
absl::Status CheckOneDirectory(Transport& transport, const FleetOptions& options);

// Waits for the updates that some shards have to reach the rest, or to be given up for lost.
// DEADLINE_EXCEEDED says which is still missing where.
absl::Status AwaitLateUpdates(Transport& transport, const FleetOptions& options,
                              std::chrono::milliseconds patience);

}  // namespace embedshard::client
