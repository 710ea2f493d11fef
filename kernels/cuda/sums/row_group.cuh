#pragma once

#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sums/quad.cuh"

namespace embedshard::kernels::cuda {

// The threads that hold one row between them: a power of two, from one thread to a whole block.
class RowGroup {
 public:
  // Each group of more than a warp has a barrier of its own, so they need not keep in step.
  // A block has at most four such groups.
  __device__ static RowGroup Independent(int lane_bits) { return {lane_bits, lane_bits}; }

  // All groups of the block call Sum together.
  __device__ static RowGroup InStep(int lane_bits) { return {lane_bits, 31 - __clz(blockDim.x)}; }

  __device__ Place PlaceIn(uint32_t dim) const {
    return {static_cast<uint32_t>(lane()), static_cast<uint32_t>(lanes()), dim};
  }
  __device__ int index() const { return threadIdx.x >> lane_bits_; }
  __device__ int lanes() const { return 1 << lane_bits_; }
  __device__ int lane() const { return threadIdx.x & (lanes() - 1); }

  // The sum of `value` over the group, with the same bits in every lane. Whole warps must call it.
  __device__ float Sum(float value) const {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      if (distance < lanes()) value += __shfl_xor_sync(kWholeWarp, value, distance);
    }
    if (lanes() <= kWarpSize) return value;

    __shared__ float of_warp[kWarpSize];
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
    Sync();
    const int warps = lanes() / kWarpSize;
    value = 0;
#pragma unroll 1
    for (int warp = 0; warp < warps; ++warp) value += of_warp[index() * warps + warp];
    Sync();
    return value;
  }

  // Whether `value` is true in any lane of the group. Whole warps must call it.
  __device__ bool Any(bool value) const {
    const bool in_warp = __any_sync(kWholeWarp, value);
    return (in_warp || lanes() > kWarpSize) && Sum(value ? 1 : 0) != 0;
  }

 private:
  __device__ RowGroup(int lane_bits, int barrier_bits)
      : lane_bits_(lane_bits), barrier_bits_(barrier_bits) {}

  // A barrier number that is not a constant would reserve all 16, and so limit occupancy.
  __device__ void Sync() const {
    const int threads = 1 << barrier_bits_;
    const int barrier = threadIdx.x >> barrier_bits_;
    if (barrier == 0) asm volatile("barrier.sync 1, %0;" ::"r"(threads) : "memory");
    if (barrier == 1) asm volatile("barrier.sync 2, %0;" ::"r"(threads) : "memory");
    if (barrier == 2) asm volatile("barrier.sync 3, %0;" ::"r"(threads) : "memory");
    if (barrier == 3) asm volatile("barrier.sync 4, %0;" ::"r"(threads) : "memory");
  }

  int lane_bits_;
  int barrier_bits_;
};

}  // namespace embedshard::kernels::cuda
