#pragma once

#include <span>

#include "absl/status/status.h"
#include "kernels/cuda/runtime/queue.h"
#include "kernels/routing.h"

namespace embedshard::kernels::cuda {

// Enqueues Backend::Partition. The lists share their launches. Takes the queue's scratch.
absl::Status Partition(std::span<const Partitioning> lists, Queue& queue);

}  // namespace embedshard::kernels::cuda
