#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/buffer.h"
#include "kernels/check.h"
#include "kernels/cuda/runtime/queue.h"

namespace embedshard::kernels::cuda {

// Does Backend::Check in one launch and one wait. The kernel reports straight to pinned memory,
// which this keeps from call to call.
class Checker {
 public:
  absl::StatusOr<std::vector<Verdict>> Check(std::span<const ArrayCheck> checks, Queue& queue);

 private:
  Buffer findings_;
};

}  // namespace embedshard::kernels::cuda
