#pragma once

#include <span>

#include "absl/status/status.h"
#include "kernels/cuda/runtime/queue.h"
#include "kernels/routing.h"

namespace embedshard::kernels::cuda {

// One launch, which takes no scratch.
absl::Status CopyBlocks(std::span<const BlockCopy> copies, Queue& queue);

}  // namespace embedshard::kernels::cuda
