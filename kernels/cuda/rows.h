// Launchers that fill or move whole rows. They allocate nothing and do not wait for the stream.
#pragma once

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/queue.h"

namespace embedshard::kernels::cuda {

// The architecture that the current GPU's kernels were compiled for. Fails if there are none.
absl::StatusOr<int> CodeVersion();

absl::Status Initialize(const TableView& table, const Initializer& init, cudaStream_t stream);

// The copies share one launch.
absl::Status CopyRows(std::span<const RowCopy> copies, Queue& queue);

}  // namespace embedshard::kernels::cuda
