#include "base/status_macros.h"
#include "kernels/cuda/runtime/code_version.h"
#include "kernels/cuda/runtime/status.h"

namespace embedshard::kernels::cuda {
namespace {

__global__ void ProbeKernel() {}

}  // namespace

absl::StatusOr<int> CodeVersion() {
  cudaFuncAttributes attributes{};
  ES_RETURN_IF_ERROR(
      ToStatus(cudaFuncGetAttributes(&attributes, ProbeKernel), "loading the kernels"));
  return attributes.ptxVersion;
}

}  // namespace embedshard::kernels::cuda
