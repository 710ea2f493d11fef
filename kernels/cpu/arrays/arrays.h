// Kernels on arrays of ids and rows. Each does what the Backend method of its name promises.
#pragma once

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/cpu/runtime/workspace.h"

namespace embedshard::kernels::cpu {

void InitializeSlots(std::span<const Initialization> lists, Workspace& workspace);

std::vector<Verdict> Check(std::span<const ArrayCheck> checks, Workspace& workspace);

bool CheckJagged(const JaggedCheck& check, std::span<KeySummary> summaries, Workspace& workspace);

void CopyRows(std::span<const RowCopy> copies, Workspace& workspace);

void CopyBlocks(std::span<const BlockCopy> copies, Workspace& workspace);

absl::Status Deduplicate(std::span<const Deduplication> lists, Workspace& workspace);

absl::Status Partition(std::span<const Partitioning> lists, Workspace& workspace);

void Run(std::span<const Operation> operations, Workspace& workspace);

}  // namespace embedshard::kernels::cpu
