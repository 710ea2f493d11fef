#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace embedshard {

// For an allocation on behalf of a part. Other shards may apply the part, so a lack of memory must
// make its sender try again, and must not refuse it.
inline absl::Status RetryIfShort(const absl::Status& status) {
  if (!absl::IsResourceExhausted(status)) return status;
  return absl::UnavailableError(absl::StrCat("memory is short: ", status.message()));
}

// The same if `writer`, which is as for Budget, says that the payload is a part's.
inline absl::Status RetryIfShort(const absl::Status& status, uint64_t writer) {
  return writer != 0 ? RetryIfShort(status) : status;
}

}  // namespace embedshard
