#include "server/metrics/failure_log.h"

#include "absl/strings/str_format.h"
#include "base/log/log.h"

namespace embedshard::server {
namespace {

constexpr std::chrono::minutes kBetweenLines(1);

bool IsOfAToken(const absl::Status& failure) {
  return absl::IsUnauthenticated(failure) || absl::IsPermissionDenied(failure);
}

// The client tries again by itself, or has gone.
bool IsRoutine(const absl::Status& failure) {
  return absl::IsUnavailable(failure) || absl::IsOutOfRange(failure) || absl::IsCancelled(failure);
}

}  // namespace

void FailureLog::Note(const absl::Status& failure, absl::FunctionRef<std::string()> caller,
                      Clock::time_point now) {
  if (!IsOfAToken(failure) && (!of_a_step_ || IsRoutine(failure))) return;
  MutexLock lock(mutex_);
  Quiet& quiet = quiet_[failure.code()];
  if (now < quiet.until) {
    ++quiet.left_out;
    return;
  }
  const int64_t left_out = std::exchange(quiet, {now + kBetweenLines}).left_out;
  lock.unlock();
  Log(Level::kWarning,
      absl::StrFormat("%s from %s has failed with %s%s", method_, caller(),
                      absl::StatusCodeToString(failure.code()),
                      left_out > 0 ? absl::StrFormat(", as have %d more", left_out) : ""),
      failure);
}

}  // namespace embedshard::server
