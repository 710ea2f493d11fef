// The CPU's kernels. Each does what the Backend method of its name promises.
#pragma once

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/cpu/plan.h"
#include "kernels/cpu/workspace.h"

namespace embedshard::kernels::cpu {

void InitializeSlots(std::span<const Initialization> lists, Workspace& workspace);

std::vector<Verdict> Check(std::span<const ArrayCheck> checks, Workspace& workspace);

void CopyRows(std::span<const RowCopy> copies, Workspace& workspace);

void CopyBlocks(std::span<const BlockCopy> copies, Workspace& workspace);

void Lookup(const Batch& batch, std::span<const MatrixView> outputs, Workspace& workspace);

absl::Status MakePlan(const Batch& batch, CpuPlan& plan, Workspace& workspace);

absl::Status Apply(const Batch& batch, const CpuPlan& plan,
                   std::span<const ConstMatrixView> gradients, std::span<const TableStep> steps,
                   Workspace& workspace);

absl::Status SumGradients(const Batch& batch, const CpuPlan& plan,
                          std::span<const ConstMatrixView> gradients,
                          std::span<const MatrixView> sums, Workspace& workspace);

void IdWeightGradients(const Batch& batch, std::span<const ConstMatrixView> gradients,
                       std::span<float* const> results, Workspace& workspace);

absl::Status Deduplicate(std::span<const Deduplication> lists, Workspace& workspace);

absl::Status Partition(std::span<const Partitioning> lists, Workspace& workspace);

void Run(std::span<const Operation> operations, Workspace& workspace);

}  // namespace embedshard::kernels::cpu
