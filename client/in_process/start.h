#pragma once

#include "absl/status/statusor.h"
#include "embedshard/in_process.h"
#include "server/host/server.h"

namespace embedshard {

// As InProcessShard::Start, with any of the server's settings.
absl::StatusOr<InProcessShard> StartInProcess(const server::Settings& settings);

}  // namespace embedshard
