// Eight floats at a time, in the compiler's portable vector types. Kernels are templates on an
// instruction set, whose `Call` compiles a function, and all that it calls, for that set.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/rules/half.h"
#include "kernels/views.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// A function that is left out of line is compiled for the baseline, and `flatten` alone does not
// reach every lambda. So whatever lies between Call and a vector loop has one of these.
#define ES_INLINE inline __attribute__((always_inline))
#define ES_INLINE_LAMBDA __attribute__((always_inline))

namespace embedshard::kernels::cpu {

inline constexpr int64_t kLanes = 8;
using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
// For loads and stores. A memcpy may be split in halves, which then stall a load of the whole.
using FloatsInMemory __attribute__((aligned(1), may_alias)) = Floats;

// An instruction set offers:
//
//   Call(f)            runs f(Isa{}) as a function of its own
//   Widen(from, to)    converts eight float16 values
//   Stream(value, to)  stores to an aligned address, past the caches if it can
//   EndStreaming()     makes those stores visible to other threads
struct Baseline {
  template <typename Function>
  __attribute__((flatten, noinline)) static void Call(const Function& function) {
    function(Baseline{});
  }

  static void Widen(const uint16_t* from, Floats& to) {
    for (int i = 0; i < kLanes; ++i) to[i] = Float16::ToFloat(from[i]);
  }

  static void Stream(const Floats& value, void* to) { *static_cast<FloatsInMemory*>(to) = value; }
  static void EndStreaming() {}
};

#ifdef __x86_64__
struct Avx2 {
  static bool Supported() {
    // Every processor that has these two has F16C.
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }

  template <typename Function>
  __attribute__((target("avx2,fma,f16c"), flatten, noinline)) static void Call(
      const Function& function) {
    function(Avx2{});
  }

  __attribute__((target("avx2,fma,f16c"))) static void Widen(const uint16_t* from, Floats& to) {
    to = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }

  __attribute__((target("avx2,fma,f16c"))) static void Stream(const Floats& value, void* to) {
    _mm256_stream_ps(static_cast<float*>(to), value);
  }

  static void EndStreaming() { _mm_sfence(); }
};
#endif

// Calls `function` with `dtype` as a compile-time constant.
template <typename Function>
ES_INLINE void WithDType(DType dtype, const Function& function) {
  if (dtype == DType::kFloat32) {
    function(std::integral_constant<DType, DType::kFloat32>{});
  } else if (dtype == DType::kFloat16) {
    function(std::integral_constant<DType, DType::kFloat16>{});
  } else {
    function(std::integral_constant<DType, DType::kBFloat16>{});
  }
}

// Calls `function` with a pointer to the ids in their own type.
template <typename Function>
ES_INLINE void WithIds(IndexView ids, const Function& function) {
  if (ids.wide()) {
    function(static_cast<const int64_t*>(ids.data()));
  } else {
    function(static_cast<const int32_t*>(ids.data()));
  }
}

// Reads a Value, which is float or Floats, that starts at element `index` of `data`.
template <typename Isa, DType kType, typename Value = Floats>
ES_INLINE Value Load(const void* data, int64_t index) {
  Value value{};
  if constexpr (std::is_same_v<Value, float>) {
    value = LoadElement(data, kType, index);
  } else if constexpr (kType == DType::kFloat32) {
    value = *reinterpret_cast<const FloatsInMemory*>(static_cast<const float*>(data) + index);
  } else if constexpr (kType == DType::kFloat16) {
    Isa::Widen(static_cast<const uint16_t*>(data) + index, value);
  } else {
    using Halves = uint16_t __attribute__((vector_size(kLanes * sizeof(uint16_t))));
    using Words = uint32_t __attribute__((vector_size(kLanes * sizeof(uint32_t))));
    Halves halves;
    std::memcpy(&halves, static_cast<const uint16_t*>(data) + index, sizeof(halves));
    value = reinterpret_cast<Floats>(__builtin_convertvector(halves, Words) << 16);
  }
  return value;
}

ES_INLINE void Store(float value, float* to) { *to = value; }
ES_INLINE void Store(const Floats& value, void* to) { *static_cast<FloatsInMemory*>(to) = value; }

// The sum of f(c) for c in [0, count). Each lane adds every eighth term and the lanes are then
// added in a tree, so the order does not depend on the instruction set.
template <typename Function>
ES_INLINE float SumColumns(int64_t count, const Function& f) {
  Floats lanes{};
  int64_t c = 0;
  for (; c + kLanes <= count; c += kLanes) {
    lanes += Floats{f(c), f(c + 1), f(c + 2), f(c + 3), f(c + 4), f(c + 5), f(c + 6), f(c + 7)};
  }
  float sum = ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) +
              ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
  for (; c < count; ++c) sum += f(c);
  return sum;
}

}  // namespace embedshard::kernels::cpu
