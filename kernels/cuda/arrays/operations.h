#pragma once

#include <span>

#include "absl/status/status.h"
#include "kernels/cuda/runtime/queue.h"
#include "kernels/operations.h"

namespace embedshard::kernels::cuda {

// One launch for each kind of operation. Takes no scratch.
absl::Status Run(std::span<const Operation> operations, Queue& queue);

}  // namespace embedshard::kernels::cuda
