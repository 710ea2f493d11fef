// Threads, locks and gRPC do not survive fork, so a child must keep away from all that has them.
#pragma once

#include "absl/status/status.h"

namespace embedshard::client {

// Call it before this process first uses gRPC. Fails as CheckNotForked does.
absl::Status ClaimProcess();

// FAILED_PRECONDITION in a descendant, by fork alone, of the process that called ClaimProcess.
absl::Status CheckNotForked();

// A deleter that does nothing in such a child, where a destructor could wait for ever.
template <typename T>
void DeleteUnlessForked(T* object) {
  if (CheckNotForked().ok()) delete object;
}

}  // namespace embedshard::client
