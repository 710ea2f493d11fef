#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "kernels/buffer.h"
#include "kernels/cuda/runtime/queue.h"
#include "kernels/jagged.h"

namespace embedshard::kernels::cuda {

// Does Backend::CheckJagged in one launch and one wait, with no copy before or after. The kernel
// reports to pinned memory, which this keeps from call to call.
class JaggedChecker {
 public:
  absl::StatusOr<bool> Check(const JaggedCheck& check, std::span<KeySummary> summaries,
                             Queue& queue);

 private:
  Buffer findings_;
};

}  // namespace embedshard::kernels::cuda
