#pragma once

#include <span>

#include "absl/status/status.h"
#include "kernels/batch.h"
#include "kernels/cuda/runtime/queue.h"

namespace embedshard::kernels::cuda {

// Enqueues Backend::IdWeightGradients, in one launch.
absl::Status IdWeightGradients(const Batch& batch, std::span<const ConstMatrixView> gradients,
                               std::span<float* const> results, Queue& queue);

}  // namespace embedshard::kernels::cuda
