#pragma once

#include <chrono>

namespace embedshard {

using Clock = std::chrono::steady_clock;

inline double Seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

// Adds the length of its life to a count of seconds.
class Stopwatch {
 public:
  explicit Stopwatch(double& seconds) : seconds_(seconds) {}
  ~Stopwatch() { seconds_ += Seconds(Clock::now() - start_); }

 private:
  double& seconds_;
  const Clock::time_point start_ = Clock::now();
};

}  // namespace embedshard
