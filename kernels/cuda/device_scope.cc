#include "kernels/cuda/device_scope.h"

#include "kernels/cuda/driver.h"

namespace embedshard::kernels::cuda {

bool DeviceScope::HasContext() {
  CUcontext context = nullptr;
  return ES_DRIVER(cuCtxGetCurrent)(&context) == CUDA_SUCCESS && context != nullptr;
}

}  // namespace embedshard::kernels::cuda
