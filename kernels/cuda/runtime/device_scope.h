#pragma once

#include <cuda_runtime_api.h>

namespace embedshard::kernels::cuda {

// Makes a GPU the calling thread's current one, and then gives the thread back the one it had. A
// thread that had none keeps this one. If the GPU is broken, the calls made inside the scope report
// it.
class DeviceScope {
 public:
  explicit DeviceScope(int device) {
    // A thread that has chosen no GPU reports GPU 0. Choosing it again would create a context
    // there, which takes memory on a card that this process may never use.
    const bool chosen = cudaGetDevice(&previous_) == cudaSuccess && HasContext();
    if (chosen && previous_ == device) return;
    restore_ = chosen;
    cudaSetDevice(device);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (restore_) cudaSetDevice(previous_);
  }

 private:
  static bool HasContext();

  int previous_ = 0;
  bool restore_ = false;
};

}  // namespace embedshard::kernels::cuda
