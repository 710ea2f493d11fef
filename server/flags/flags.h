#pragma once

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/host/server.h"

namespace embedshard::server {

// Also sets the log's format. Ends the process after --help, --version or a flag that is unknown.
absl::StatusOr<Settings> ParseFlags(int argc, char** argv);

// For a server within another program. Each is --NAME=VALUE, or --NAME for true. It leaves the
// flags' global values as they were, and never ends the process. Any thread may call it.
absl::StatusOr<Settings> SettingsOf(std::span<const std::string> flags);

}  // namespace embedshard::server
