#pragma once

#include <memory>

#include "absl/status/status.h"
#include "client/session/connection.h"

namespace embedshard::client {

// Makes the shards go on from the rows that they have, as a writer with accept_half_step does, for
// plain updates and for each job whose histories differ and have stopped changing.
absl::Status AcceptHalfSteps(const std::shared_ptr<Connection>& connection);

}  // namespace embedshard::client
