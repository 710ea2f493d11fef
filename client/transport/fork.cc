#include "client/transport/fork.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>

#include "absl/strings/str_format.h"

namespace embedshard::client {
namespace {

constinit std::atomic<pid_t> owner = 0;
constinit std::atomic<bool> forked = false;  // A step asks several times, and getpid is not free.

}  // namespace

absl::Status ClaimProcess() {
  pid_t none = 0;
  if (owner.compare_exchange_strong(none, getpid())) {
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
  }
  return CheckNotForked();
}

absl::Status CheckNotForked() {
  if (!forked) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "this process was forked from process %d after that had connected to a fleet, and a client "
      "does not survive fork; use it only in the parent, or start the child with spawn",
      owner.load()));
}

}  // namespace embedshard::client
