// Lets a kernel start while the one before it ends, which hides a few microseconds for each launch.
#pragma once

#include <cstddef>

#include "absl/status/status.h"
#include "base/status_macros.h"
#include "kernels/cuda/runtime/queue.h"
#include "kernels/cuda/runtime/status.h"

namespace embedshard::kernels::cuda {

// The dynamic shared memory that every kernel here may take without asking.
inline constexpr size_t kDefaultSharedBytes = (size_t{48} << 10) - kStaticSharedBytes;

struct Grid {
  unsigned blocks;
  unsigned threads;
  size_t shared_bytes = 0;
  // Only if nothing that the kernel reads through the read-only cache, as with __ldg, is written by
  // one that it may overlap: such loads need not follow AwaitPreviousKernel.
  bool early = true;
};

// A kernel that LaunchEarly starts must call this, in every thread, before it touches any memory
// but uploaded arguments. It also lets the next kernel start early.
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
  if (grid.shared_bytes > kDefaultSharedBytes) {
    // Always the same limit, because other threads may be launching this kernel too.
    ES_RETURN_IF_ERROR(
        ToStatus(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      static_cast<int>(queue.most_shared_bytes())),
                 doing));
  }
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
