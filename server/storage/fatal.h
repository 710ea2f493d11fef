#pragma once

#include "absl/status/status.h"

namespace embedshard::server {

// For a failure that comes after something has changed, and so must not pass for a refusal.
inline absl::Status Fatal(const absl::Status& status) {
  return status.ok() ? status : absl::InternalError(status.message());
}

}  // namespace embedshard::server
