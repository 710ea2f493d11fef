#pragma once

#include <cstdio>

#include "absl/strings/str_format.h"

namespace embedshard::client {

// Tells the user of something that is no failure of the call, on standard error.
inline void Notice(absl::string_view message) {
  absl::FPrintF(stderr, "embedshard: %s\n", message);
}

}  // namespace embedshard::client
