// Integer atomics for code that runs on either device. They order nothing but themselves.
#pragma once

#include <cstdint>

#include "kernels/host_device.h"

namespace embedshard::kernels {

// Each returns the value from before.
template <typename T>
EMBEDSHARD_HOST_DEVICE T AtomicAdd(T* word, T value) {
#ifdef __CUDA_ARCH__
  return atomicAdd(word, value);
#else
  return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
#endif
}

EMBEDSHARD_HOST_DEVICE uint32_t AtomicOr(uint32_t* word, uint32_t bits) {
#ifdef __CUDA_ARCH__
  return atomicOr(word, bits);
#else
  return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
#endif
}

EMBEDSHARD_HOST_DEVICE uint32_t AtomicSwapIf(uint32_t* word, uint32_t expected, uint32_t value) {
#ifdef __CUDA_ARCH__
  return atomicCAS(word, expected, value);
#else
  __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
#endif
}

// For words that other threads of the same kernel write.
EMBEDSHARD_HOST_DEVICE uint32_t AtomicLoad(const uint32_t* word) {
#ifdef __CUDA_ARCH__
  return __ldcg(word);
#else
  return __atomic_load_n(word, __ATOMIC_RELAXED);
#endif
}

EMBEDSHARD_HOST_DEVICE void AtomicStore(uint32_t* word, uint32_t value) {
#ifdef __CUDA_ARCH__
  __stcg(word, value);
#else
  __atomic_store_n(word, value, __ATOMIC_RELAXED);
#endif
}

}  // namespace embedshard::kernels
