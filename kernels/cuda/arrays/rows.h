// Launchers that fill or move whole rows. They take no scratch and do not wait for the stream.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/cuda/runtime/queue.h"

namespace embedshard::kernels::cuda {

// Each is one launch.
absl::Status InitializeSlots(std::span<const Initialization> lists, Queue& queue);
absl::Status CopyRows(std::span<const RowCopy> copies, Queue& queue);

}  // namespace embedshard::kernels::cuda
