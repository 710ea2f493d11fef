// Moves one row between its stored type and floats.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/runtime/vectors.h"
#include "kernels/rules/half.h"
#include "kernels/views.h"

namespace embedshard::kernels::cpu {

inline constexpr int64_t kCacheLineBytes = 64;

// Prefetching runs about this far ahead: enough to hide a miss.
inline constexpr int64_t kPrefetchBytes = 8192;
inline constexpr int64_t kMostRowsAhead = 32;

ES_INLINE int64_t RowsAhead(int64_t row_bytes) {
  return std::clamp<int64_t>(kPrefetchBytes / row_bytes, 1, kMostRowsAhead);
}

// Starts to load a row, or the start of a long one, whose rest the hardware fetches by itself.
ES_INLINE void PrefetchRow(const void* row, int64_t bytes) {
  constexpr int kToL1 = 3;  // On Zen 5, lookups are 7% faster than with a hint to stop at L2.
  const char* const begin = static_cast<const char*>(row);
  const int64_t length = std::min(bytes, kPrefetchBytes);
  for (int64_t at = 0; at < length; at += kCacheLineBytes) __builtin_prefetch(begin + at, 0, kToL1);
  if (length % kCacheLineBytes != 0) __builtin_prefetch(begin + length - 1, 0, kToL1);
}

template <typename Isa>
ES_INLINE void LoadRow(const void* from, DType dtype, int64_t stride, int64_t count, float* to) {
  WithDType(dtype, [&](auto type) ES_INLINE_LAMBDA {
    int64_t c = 0;
    if (stride == 1) {
      for (; c + kLanes <= count; c += kLanes) Store(Load<Isa, type()>(from, c), to + c);
    }
    for (; c < count; ++c) to[c] = LoadElement(from, type(), c * stride);
  });
}

// Rounds to nearest.
ES_INLINE void StoreRow(const float* from, int64_t count, void* to, DType dtype, int64_t stride) {
  if (stride != 1) {
    for (int64_t c = 0; c < count; ++c) StoreElement(to, dtype, c * stride, from[c]);
    return;
  }
  WithDType(dtype, [&](auto type) ES_INLINE_LAMBDA {
    for (int64_t c = 0; c < count; ++c) StoreElement(to, type(), c, from[c]);
  });
}

// As memcpy, but inline, which is faster for the lengths that rows have.
ES_INLINE void CopyRow(const void* from, int64_t bytes, void* to) {
  const char* const source = static_cast<const char*>(from);
  char* const target = static_cast<char*>(to);
  constexpr int64_t kStep = sizeof(Floats);
  if (bytes < kStep) {
    std::memcpy(target, source, bytes);
    return;
  }
  const auto copy = [&](int64_t at) ES_INLINE_LAMBDA {
    const Floats chunk = *reinterpret_cast<const FloatsInMemory*>(source + at);
    Store(chunk, target + at);
  };
  for (int64_t at = 0; at + kStep < bytes; at += kStep) copy(at);
  copy(bytes - kStep);
}

// Whether each row of `matrix` is made of whole cache lines.
inline bool CanStreamTo(const MatrixView& matrix) {
  const int64_t size = SizeOf(matrix.dtype);
  return reinterpret_cast<uintptr_t>(matrix.data) % kCacheLineBytes == 0 &&
         matrix.row_stride * size % kCacheLineBytes == 0 &&
         matrix.cols * size % kCacheLineBytes == 0;
}

// As CopyRow, for such a row, without first reading the lines that it overwrites.
template <typename Isa>
ES_INLINE void StreamRow(const void* from, int64_t bytes, void* to) {
  for (int64_t at = 0; at < bytes; at += sizeof(Floats)) {
    const Floats chunk =
        *reinterpret_cast<const FloatsInMemory*>(static_cast<const char*>(from) + at);
    Isa::Stream(chunk, static_cast<char*>(to) + at);
  }
}

}  // namespace embedshard::kernels::cpu
