// Decides the updates that dead clients have left held, so that every shard has each or none does.
#pragma once

#include <cstdint>
#include <set>
#include <tuple>

#include "absl/status/status.h"
#include "client/session/session.h"

namespace embedshard::client {

using HoldName = std::tuple<uint64_t, int, int64_t>;  // Its writer, first rank and number.
absl::StatusOr<std::set<HoldName>> ListHolds(Session& session);

// Commits everywhere what any shard has committed, and drops the other updates of writers that have
// ended. It disturbs no live writer, and any number of clients may do it at once. It does end the
// writers of any `overdue` updates that are still held.
absl::Status Heal(Session& session, const std::set<HoldName>& overdue = {});

// The same for the holder of the fleet's lease. It does not wait for commits that the pause
// forbids.
absl::Status HealUnderLease(Session& session);

}  // namespace embedshard::client
