// Conversions between float and the bits of the two 16-bit formats. They are free of branches and
// of special instructions, so they vectorize and give the same bits on every device.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/host_device.h"
#include "kernels/views.h"

namespace embedshard::kernels {

EMBEDSHARD_HOST_DEVICE uint32_t BitsOf(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof(bits));
  return bits;
}

EMBEDSHARD_HOST_DEVICE float FloatOf(uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

inline constexpr uint32_t kMagnitudeMask = 0x7FFFFFFFU;
inline constexpr uint32_t kInfinityBits = 0x7F800000U;

// Each format converts three ways. `Nearest` rounds to even and overflows to infinity.
// `Stochastic` rounds away from zero with a probability equal to the fraction dropped, given
// uniform `random` bits, and saturates at the largest finite value. Both keep a NaN.
struct Float16 {
  static constexpr uint32_t kRebias = (127U - 15U) << 23;
  static constexpr uint32_t kSmallestNormal = (127U - 14U) << 23;

  EMBEDSHARD_HOST_DEVICE static float ToFloat(uint16_t half) {
    const uint32_t magnitude = half & 0x7FFFU;
    const uint32_t normal = (magnitude << 13) + kRebias;
    const uint32_t subnormal = BitsOf(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    const uint32_t finite = magnitude < 0x400U ? subnormal : normal;
    const uint32_t bits = magnitude >= 0x7C00U ? normal | kInfinityBits : finite;
    return FloatOf(bits | ((half & 0x8000U) << 16));
  }

  EMBEDSHARD_HOST_DEVICE static uint16_t Nearest(float value) {
    const uint32_t magnitude = BitsOf(value) & kMagnitudeMask;
    const uint32_t normal = (magnitude - kRebias + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    const uint32_t subnormal = BitsOf(FloatOf(magnitude) + 0.5F) - BitsOf(0.5F);
    return Finish(value, magnitude < kSmallestNormal ? subnormal : normal, 0x7C00U);
  }

  EMBEDSHARD_HOST_DEVICE static uint16_t Stochastic(float value, uint32_t random) {
    const uint32_t magnitude = BitsOf(value) & kMagnitudeMask;
#ifdef __CUDA_ARCH__
    // The same value as below, by way of subnormal floats, which are slow only on a CPU.
    const uint32_t fixed = BitsOf(FloatOf(magnitude) * 0x1p-112F);
#else
    // Lifting a subnormal into the lowest normal binade keeps its spacing.
    const uint32_t lifted = BitsOf(FloatOf(magnitude) + 0x1p-14F) - (1U << 23);
    const uint32_t fixed = (magnitude < kSmallestNormal ? lifted : magnitude) - kRebias;
#endif
    return Finish(value, (fixed + (random >> 19)) >> 13, 0x7BFFU);
  }

 private:
  EMBEDSHARD_HOST_DEVICE static uint16_t Finish(float value, uint32_t rounded, uint32_t limit) {
    const bool nan = (BitsOf(value) & kMagnitudeMask) > kInfinityBits;
    const uint32_t limited = rounded < limit ? rounded : limit;
    return static_cast<uint16_t>((nan ? 0x7E00U : limited) | ((BitsOf(value) >> 16) & 0x8000U));
  }
};

struct BFloat16 {
  EMBEDSHARD_HOST_DEVICE static float ToFloat(uint16_t half) {
    return FloatOf(static_cast<uint32_t>(half) << 16);
  }

  EMBEDSHARD_HOST_DEVICE static uint16_t Nearest(float value) {
    return Finish(value, 0x7FFFU + ((BitsOf(value) >> 16) & 1U), 0x7F80U);
  }

  EMBEDSHARD_HOST_DEVICE static uint16_t Stochastic(float value, uint32_t random) {
    return Finish(value, random >> 16, 0x7F7FU);
  }

 private:
  EMBEDSHARD_HOST_DEVICE static uint16_t Finish(float value, uint32_t bias, uint32_t limit) {
    const uint32_t magnitude = BitsOf(value) & kMagnitudeMask;
    const uint32_t rounded = (magnitude + bias) >> 16;
    const uint32_t limited = rounded < limit ? rounded : limit;
    const uint32_t sign = (BitsOf(value) >> 16) & 0x8000U;
    return static_cast<uint16_t>((magnitude > kInfinityBits ? 0x7FC0U : limited) | sign);
  }
};

// Element `index` of an array of `dtype`. For code that is not a hot loop.
EMBEDSHARD_HOST_DEVICE float LoadElement(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  const uint16_t half = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::kFloat16 ? Float16::ToFloat(half) : BFloat16::ToFloat(half);
}

// Rounds to nearest.
EMBEDSHARD_HOST_DEVICE void StoreElement(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] =
        dtype == DType::kFloat16 ? Float16::Nearest(value) : BFloat16::Nearest(value);
  }
}

}  // namespace embedshard::kernels
