#pragma once

#include <span>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/cuda/runtime/queue.h"

namespace embedshard::kernels::cuda {

// Enqueues Backend::Deduplicate. The lists share their launches. Takes the queue's scratch.
absl::Status Deduplicate(std::span<const Deduplication> lists, Queue& queue);

}  // namespace embedshard::kernels::cuda
