// Launchers that move bytes and set bits. Each is one launch, and allocates nothing.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "kernels/cuda/queue.h"
#include "kernels/routing.h"

namespace embedshard::kernels::cuda {

absl::Status CopyBlocks(std::span<const BlockCopy> copies, Queue& queue);

absl::Status MarkRows(std::span<const RowMarking> lists, Queue& queue);

}  // namespace embedshard::kernels::cuda
