#pragma once

#include "absl/status/statusor.h"

namespace embedshard::kernels::cuda {

// The architecture that the current GPU's kernels were compiled for. Fails if there are none.
absl::StatusOr<int> CodeVersion();

}  // namespace embedshard::kernels::cuda
