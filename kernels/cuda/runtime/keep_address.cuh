#pragma once

#include <cstdint>

#include "kernels/cuda/runtime/segments.cuh"

namespace embedshard::kernels::cuda {

// The same pointer into shared memory. The compiler would rather work a known address out again at
// each use than keep it, and on Hopper that reads a slow register. Whole warps must call it.
template <typename T>
__device__ __forceinline__ T* KeepAddress(T* shared) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  return static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(kWholeWarp, address, 0)));
}

}  // namespace embedshard::kernels::cuda
