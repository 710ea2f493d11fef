// The backward pass. Each does what the Backend method of its name promises.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "kernels/batch.h"
#include "kernels/cpu/runtime/workspace.h"
#include "kernels/cpu/update/plan.h"

namespace embedshard::kernels::cpu {

absl::Status Apply(const Batch& batch, const CpuPlan& plan,
                   std::span<const ConstMatrixView> gradients, std::span<const TableStep> steps,
                   Workspace& workspace);

absl::Status SumGradients(const Batch& batch, const CpuPlan& plan,
                          std::span<const ConstMatrixView> gradients,
                          std::span<const MatrixView> sums, Workspace& workspace);

void IdWeightGradients(const Batch& batch, std::span<const ConstMatrixView> gradients,
                       std::span<float* const> results, Workspace& workspace);

}  // namespace embedshard::kernels::cpu
