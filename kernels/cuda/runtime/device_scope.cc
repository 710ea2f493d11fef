#include "kernels/cuda/runtime/device_scope.h"

#include "kernels/cuda/runtime/driver.h"

namespace embedshard::kernels::cuda {

bool DeviceScope::HasContext() {
  CUcontext context = nullptr;
  return ES_DRIVER(cuCtxGetCurrent)(&context) == CUDA_SUCCESS && context != nullptr;
}

}  // namespace embedshard::kernels::cuda
