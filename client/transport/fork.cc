#include "client/transport/fork.h"

#include <unistd.h>

#include <atomic>

#include "absl/strings/str_format.h"

namespace embedshard::client {
namespace {

std::atomic<pid_t>& Owner() {
  static constinit std::atomic<pid_t> owner = 0;
  return owner;
}

}  // namespace

absl::Status ClaimProcess() {
  pid_t none = 0;
  Owner().compare_exchange_strong(none, getpid());
  return CheckNotForked();
}

absl::Status CheckNotForked() {
  const pid_t owner = Owner();
  if (owner == 0 || owner == getpid()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "this process was forked from process %d after that had connected to a fleet, and a client "
      "does not survive fork; use it only in the parent, or start the child with spawn",
      owner));
}

}  // namespace embedshard::client
