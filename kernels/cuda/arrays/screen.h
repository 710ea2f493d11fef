#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "kernels/views.h"

namespace embedshard::kernels::cuda {

// Does Backend::Screen. Its arguments travel with its launches, so it needs no Queue.
absl::Status Screen(std::span<const ConstMatrixView> matrices, std::span<std::byte> alarm,
                    cudaStream_t stream);

}  // namespace embedshard::kernels::cuda
