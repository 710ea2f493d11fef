#pragma once

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace embedshard::kernels::cuda {

// `doing` completes "failed while ...".
inline absl::Status ToStatus(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Otherwise the next launch would report this error as its own.
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat("CUDA failed while ", doing, ": ", cudaGetErrorString(error), " (",
                       cudaGetErrorName(error), ")")};
}

// Checks the launches that this thread has made since the last check.
inline absl::Status Launched(const char* doing) { return ToStatus(cudaGetLastError(), doing); }

}  // namespace embedshard::kernels::cuda
