// Does what Backend::Lookup promises.
#pragma once

#include <span>

#include "kernels/batch.h"
#include "kernels/cpu/runtime/workspace.h"

namespace embedshard::kernels::cpu {

void Lookup(const Batch& batch, std::span<const MatrixView> outputs, Workspace& workspace);

}  // namespace embedshard::kernels::cpu
