// CUDA's driver is looked up at run time, so that the library also loads where there is none.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace embedshard::kernels::cuda {

// Stands for a function that the driver lacks.
template <typename... Arguments>
CUresult NotSupported(Arguments... /*arguments*/) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

// The driver's function of this name, as CUDA 12.0 declares it.
template <typename Function>
Function* FindInDriver(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  if (function == nullptr) return NotSupported;
  return reinterpret_cast<Function*>(function);
}

}  // namespace embedshard::kernels::cuda

// ES_DRIVER(cuMemUnmap)(address, bytes) calls that function, and looks it up only once.
#define ES_DRIVER(name)                                                   \
  [] {                                                                    \
    static auto* const function =                                         \
        ::embedshard::kernels::cuda::FindInDriver<decltype(name)>(#name); \
    return function;                                                      \
  }()
