// The syntax of a TCP address, for those who dial one and those who listen on one.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace embedshard {

struct HostPort {
  std::string host;  // A name or an IP address, without brackets.
  int port = 0;      // 0 to 65535.

  std::string ToString() const;
};

// Reads "name:7470", "10.0.0.1:7470" or "[::1]:7470", and looks up no name. A failure is
// INVALID_ARGUMENT, and says what is wanted. The caller adds what it got, and from where.
absl::StatusOr<HostPort> ParseHostPort(std::string_view text);

}  // namespace embedshard
