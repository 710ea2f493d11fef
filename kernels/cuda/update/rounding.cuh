// The stochastic rounding of half.h, two columns at a time and in a third of the instructions. It
// gives the same bits for values within the type's finite range, and is for no others.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/cuda/sums/quad.cuh"
#include "kernels/rules/random.h"

namespace embedshard::kernels::cuda {

__device__ __forceinline__ uint32_t RoundTwo(DType dtype, float low, float high, uint32_t random) {
  if (dtype == DType::kBFloat16) {
    return __byte_perm(__float_as_uint(low) + (random >> 16),
                       __float_as_uint(high) + (random & 0xFFFFU), 0x7632);
  }
  // At this scale a float has 13 bits below a half's last, among the subnormals too.
  const auto dither = [](float value, uint32_t bits) {
    return __uint_as_float(__float_as_uint(value * 0x1p-112F) + (bits >> 19)) * 0x1p112F;
  };
  low = dither(low, random);
  high = dither(high, random << 16);
#if __CUDA_ARCH__ >= 800
  uint32_t both;
  asm("cvt.rz.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
#else
  return __byte_perm(__half_as_ushort(__float2half_rz(low)),
                     __half_as_ushort(__float2half_rz(high)), 0x5410);
#endif
}

// `key` is the row's UpdateRule::RoundingKey.
template <int N>
__device__ __forceinline__ void StoreRounded(void* row, const RowFormat& format, Place place,
                                             const Quad (&values)[N], uint64_t key) {
#pragma unroll
  for (int q = 0; q < N; ++q) {
    const uint32_t first = place.Column(q) / 2;
    StoreHalves(row, format, place, q,
                {RoundTwo(format.dtype, values[q][0], values[q][1], RandomBits(key, first)),
                 RoundTwo(format.dtype, values[q][2], values[q][3], RandomBits(key, first + 1))});
  }
}

}  // namespace embedshard::kernels::cuda
