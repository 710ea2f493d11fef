// The server's log, on standard error. Whatever a message holds, it stays one line of text.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"

namespace embedshard {

enum class Level : uint8_t { kInfo, kWarning, kError, kCritical };

// Call it before any thread starts. With `json`, each line is an object.
void SetLogFormat(bool json);

// Leaves out what is less than a warning, for a server within a user's program.
void QuietenLog();

// Adds the message of `cause`, if that is a failure.
void Log(Level level, const std::string& message, const absl::Status& cause = absl::OkStatus());

}  // namespace embedshard
