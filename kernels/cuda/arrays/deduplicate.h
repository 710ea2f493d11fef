#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/cuda/runtime/queue.h"

namespace embedshard::kernels::cuda {

// Enqueues Backend::Deduplicate. The lists share their launches. Takes the queue's scratch.
// Calls `between` before it enqueues the last `inverse`. That may not use the queue's scratch.
absl::Status Deduplicate(std::span<const Deduplication> lists,
                         absl::FunctionRef<absl::Status()> between, Queue& queue);

}  // namespace embedshard::kernels::cuda
