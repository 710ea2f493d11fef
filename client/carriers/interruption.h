#pragma once

#include <chrono>
#include <functional>
#include <utility>

#include "absl/status/status.h"
#include "base/stopwatch.h"

namespace embedshard::client {

inline constexpr std::chrono::milliseconds kInterruptionInterval(50);

inline absl::Status Interrupted() { return absl::CancelledError("the call was interrupted"); }

// Asks FleetOptions::interrupted no more often than that says, and not again once it is true.
class Interruption {
 public:
  explicit Interruption(const std::function<bool()>& ask) : ask_(ask) {}

  bool happened() const { return happened_; }

  bool operator()() {
    if (happened_ || !ask_ || Clock::now() - asked_ < kInterruptionInterval) return happened_;
    asked_ = Clock::now();
    return happened_ = ask_();
  }

 private:
  const std::function<bool()>& ask_;
  Clock::time_point asked_ = Clock::now();
  bool happened_ = false;
};

}  // namespace embedshard::client
