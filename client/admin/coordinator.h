// Leads all shards through a restore, or other work on checkpoints. Fleet's methods of these names
// say more.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/session/session.h"
#include "embedshard/client/checkpoint.h"

namespace embedshard::client {

struct Restoring {
  std::string name;
  std::span<const std::string> tables;  // Empty means all.
};

absl::StatusOr<Checkpoint> Restore(Session& session, const Restoring& what,
                                   const Progress& progress);
absl::Status Reset(Session& session);
absl::StatusOr<std::vector<Checkpoint>> ListCheckpoints(Session& session);
absl::Status Verify(Session& session, const std::string& name, const Progress& progress);
absl::Status DeleteCheckpoint(Session& session, const std::string& name);

}  // namespace embedshard::client
