// What a client can ask of a shard's copies.
#pragma once

#include <chrono>

#include "absl/status/status.h"
#include "client/session/session.h"

namespace embedshard::client {

// These are Fleet's.
absl::Status Switchover(Session& session, int shard);
absl::Status WaitUntilReplicated(Session& session, std::chrono::milliseconds timeout);

}  // namespace embedshard::client
