// Decides the updates that dead clients have left held, so that every shard has each or none does.
#pragma once

#include "absl/status/status.h"
#include "client/session/session.h"

namespace embedshard::client {

// Commits everywhere what any shard has committed, and drops the other updates of writers that have
// ended. It disturbs no live writer, and any number of clients may do it at once.
absl::Status Heal(Session& session);

// The same for the holder of the fleet's lease. It does not wait for commits that the pause
// forbids.
absl::Status HealUnderLease(Session& session);

}  // namespace embedshard::client
