// Lets a kernel start while the one before it ends, which hides a few microseconds for each launch.
#pragma once

#include <cstddef>

#include "absl/status/status.h"
#include "kernels/cuda/runtime/queue.h"
#include "kernels/cuda/runtime/status.h"

namespace embedshard::kernels::cuda {

struct Grid {
  unsigned blocks;
  unsigned threads;
  size_t shared_bytes = 0;
  // Only if nothing that the kernel reads through the read-only cache, as with __ldg, is written by
  // one that it may overlap: such loads need not follow AwaitPreviousKernel.
  bool early = true;
};

// A kernel that LaunchEarly starts must call this, in every thread, before it touches any memory
// but staged arguments. It also lets the next kernel start early.
__device__ __forceinline__ void AwaitPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

template <typename... Parameters>
absl::Status LaunchEarly(void (*kernel)(Parameters...), Grid grid, const char* doing, Queue& queue,
                         Parameters... arguments) {
  if (grid.blocks == 0) return absl::OkStatus();
  cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = queue.stream(),
                                  .attrs = &early,
                                  .numAttrs = grid.early && queue.launches_early() ? 1U : 0U};
  return ToStatus(cudaLaunchKernelEx(&config, kernel, arguments...), doing);
}

}  // namespace embedshard::kernels::cuda
