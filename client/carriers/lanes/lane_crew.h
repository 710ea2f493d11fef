#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "base/descriptor.h"
#include "base/stopwatch.h"
#include "base/task_queue.h"
#include "client/carriers/lanes/lane_job.h"

namespace embedshard::client {

// Drives the jobs of one round trip: small ones on its caller's thread, so that they wake nobody,
// and large ones on a few more. One thread at a time may call it.
class LaneCrew {
 public:
  // `size` counts the caller.
  LaneCrew(TaskQueue& helpers, int size) : helpers_(helpers), size_(size) {}

  void Add(std::vector<LaneJob> jobs);
  // Works until `done`, which can change only as jobs end. False if `patience` has passed first.
  bool Work(std::chrono::nanoseconds patience, absl::FunctionRef<bool()> done);

 private:
  struct Shift;

  // Takes over the jobs of helpers that have not begun, as all may be busy.
  void TakeOverLateShifts();

  TaskQueue& helpers_;
  const int size_;
  const Clock::time_point begun_ = Clock::now();
  std::vector<LaneJob> own_;
  std::vector<std::shared_ptr<Shift>> shifts_;
  std::shared_ptr<Descriptor> bell_;  // Helpers ring it as their jobs end.
};

}  // namespace embedshard::client
