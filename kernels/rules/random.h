// Counter-based random bits. Placement, initial values and stochastic rounding all derive from
// these functions, so changing one changes what stored tables mean.
#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/host_device.h"

namespace embedshard::kernels {

// SplitMix64's step: a bijection in which every input bit reaches every output bit.
EMBEDSHARD_HOST_DEVICE constexpr uint64_t Mix(uint64_t x) {
  x += 0x9E3779B97F4A7C15ULL;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31);
}

// The key of the random stream named `value` within the stream `key`.
EMBEDSHARD_HOST_DEVICE constexpr uint64_t Derive(uint64_t key, uint64_t value) {
  return Mix(key ^ Mix(value));
}

// The `counter`th 32 bits of the stream `key`. Uses only 32-bit arithmetic, which vectorizes.
EMBEDSHARD_HOST_DEVICE constexpr uint32_t RandomBits(uint64_t key, uint32_t counter) {
  uint32_t x = static_cast<uint32_t>(key) + counter * 0x9E3779B9U;
  x = (x ^ (x >> 16)) * 0x85EBCA6BU;
  x += static_cast<uint32_t>(key >> 32);
  x = (x ^ (x >> 13)) * 0xC2B2AE35U;
  return x ^ (x >> 16);
}

// The stream of the table called `name`, for the user's `seed`.
constexpr uint64_t TableKey(std::string_view name, uint64_t seed) {
  uint64_t key = Mix(seed);
  for (const char c : name) key = Derive(key, static_cast<unsigned char>(c));
  return key;
}

}  // namespace embedshard::kernels
