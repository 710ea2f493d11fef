// A table's initial values: a pure function of (table key, id, column).
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/host_device.h"
#include "kernels/initializer.h"
#include "kernels/rules/half.h"
#include "kernels/rules/random.h"

namespace embedshard::kernels {

// The maths libraries of the CPU and the GPU round differently. The functions below use only
// correctly rounded operations, with every multiply-add written out, so both give the same bits.

// ln(x) for a positive, normal x, from the series of 2 atanh(t).
EMBEDSHARD_HOST_DEVICE float PortableLog(float x) {
  const int32_t exponent = static_cast<int32_t>(BitsOf(x) - BitsOf(0.70710678F)) >> 23;
  const float mantissa = FloatOf(BitsOf(x) - (static_cast<uint32_t>(exponent) << 23));
  const float t = (mantissa - 1) / (mantissa + 1);
  const float t2 = t * t;
  const float series = fmaf(fmaf(fmaf(2.0F / 7, t2, 2.0F / 5), t2, 2.0F / 3), t2, 2.0F);
  return fmaf(static_cast<float>(exponent), 0.69314718F, t * series);
}

// sin(x) for |x| <= pi / 2, from its Taylor series.
EMBEDSHARD_HOST_DEVICE float PortableSin(float x) {
  const float x2 = x * x;
  float series = fmaf(-1.0F / 39916800, x2, 1.0F / 362880);
  series = fmaf(fmaf(series, x2, -1.0F / 5040), x2, 1.0F / 120);
  return x * fmaf(fmaf(series, x2, -1.0F / 6), x2, 1.0F);
}

// Uniform on (0, 1), symmetric about a half.
EMBEDSHARD_HOST_DEVICE float UnitInterval(uint32_t bits) {
  return fmaf(static_cast<float>(static_cast<int32_t>(bits >> 9)), 0x1p-23F, 0x1p-24F);
}

// `row_key` is Derive(table key, id).
EMBEDSHARD_HOST_DEVICE float InitialValue(const Initializer& init, uint64_t row_key,
                                          uint32_t column) {
  if (init.kind == Initializer::Kind::kConstant) return init.first;
  const float u = UnitInterval(RandomBits(row_key, 2 * column));
  if (init.kind == Initializer::Kind::kUniform) {
    return fmaf(u, init.second - init.first, init.first);
  }
  // Box and Muller's transform.
  const float angle = (UnitInterval(RandomBits(row_key, 2 * column + 1)) - 0.5F) * 3.14159265F;
  return fmaf(sqrtf(-2 * PortableLog(u)) * PortableSin(angle), init.second, init.first);
}

}  // namespace embedshard::kernels
