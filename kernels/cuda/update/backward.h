// The launchers behind the Backend methods of the same names.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "kernels/batch.h"
#include "kernels/cuda/runtime/queue.h"
#include "kernels/cuda/update/plan.h"

namespace embedshard::kernels::cuda {

absl::Status Apply(const Batch& batch, const SortedPlan& plan,
                   std::span<const ConstMatrixView> gradients, std::span<const TableStep> steps,
                   Queue& queue);

absl::Status SumGradients(const Batch& batch, const SortedPlan& plan,
                          std::span<const ConstMatrixView> gradients,
                          std::span<const MatrixView> sums, Queue& queue);

}  // namespace embedshard::kernels::cuda
