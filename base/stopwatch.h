#pragma once

#include <chrono>

namespace embedshard {

using Clock = std::chrono::steady_clock;

// Adds the length of its life to a count of seconds.
class Stopwatch {
 public:
  explicit Stopwatch(double& seconds) : seconds_(seconds) {}
  ~Stopwatch() { seconds_ += std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  double& seconds_;
  const Clock::time_point start_ = Clock::now();
};

}  // namespace embedshard
