#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/mutex.h"
#include "base/stopwatch.h"

namespace embedshard::server {

// Logs those of one method's failures that an operator should see: refused tokens, and whatever
// stops a step. Each status code gets a line a minute at most. Any thread may call it.
class FailureLog {
 public:
  FailureLog(std::string method, bool of_a_step)
      : method_(std::move(method)), of_a_step_(of_a_step) {}

  void Note(const absl::Status& failure, absl::FunctionRef<std::string()> caller,
            Clock::time_point now);

 private:
  struct Quiet {
    Clock::time_point until;
    int64_t left_out = 0;
  };

  const std::string method_;
  const bool of_a_step_;
  Mutex mutex_;
  std::map<absl::StatusCode, Quiet> quiet_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::server
