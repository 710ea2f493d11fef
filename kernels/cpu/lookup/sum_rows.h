// The inner loop of both pooling and the backward pass: a weighted sum of scattered rows.
//
// `Terms` says what to add. For each index i it offers:
//
//   const void* Row(i)     the row, contiguous
//   float Scale(i)         its factor
//   bool Skips(i)          true to leave it out
//   const void* Ahead(i)   a row that will be wanted soon
//
// Each column is summed on its own and in the order of the terms, so how columns are grouped into
// registers never changes a result.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/batch.h"
#include "kernels/cpu/runtime/rows.h"
#include "kernels/cpu/runtime/vectors.h"

namespace embedshard::kernels::cpu {

// Sums kCount Values of columns, from `column` on, in registers.
template <typename Isa, DType kType, typename Value, int kCount, typename Terms>
ES_INLINE void SumBlock(const Terms& terms, int64_t begin, int64_t end, int64_t column,
                        float* out) {
  constexpr int64_t kWidth = std::is_same_v<Value, float> ? 1 : kLanes;
  const int64_t offset = column * SizeOf(kType);
  std::array<Value, kCount> sums{};
  for (int64_t i = begin; i < end; ++i) {
    PrefetchRow(static_cast<const char*>(terms.Ahead(i)) + offset, kCount * kWidth * SizeOf(kType));
    if (terms.Skips(i)) continue;
    const char* const row = static_cast<const char*>(terms.Row(i)) + offset;
    const float scale = terms.Scale(i);
#pragma GCC unroll 16
    for (int k = 0; k < kCount; ++k) sums[k] += scale * Load<Isa, kType, Value>(row, k * kWidth);
  }
#pragma GCC unroll 16
  for (int k = 0; k < kCount; ++k) Store(sums[k], out + column + k * kWidth);
}

// out[0 : dim] = the sum of terms [begin, end), one after another.
template <typename Isa, DType kType, typename Terms>
ES_INLINE void SumFlat(const Terms& terms, int64_t begin, int64_t end, int64_t dim, float* out) {
  int64_t c = 0;
  if (dim < kLanes) {
    for (; c + 4 <= dim; c += 4) SumBlock<Isa, kType, float, 4>(terms, begin, end, c, out);
    for (; c < dim; ++c) SumBlock<Isa, kType, float, 1>(terms, begin, end, c, out);
    return;
  }
  // Reading more of a row at once suits memory. Plain float32 terms need no spare register.
  if constexpr (kType == DType::kFloat32 && requires { Terms::Scale(0); }) {
    for (; c + 16 * kLanes <= dim; c += 16 * kLanes) {
      SumBlock<Isa, kType, Floats, 16>(terms, begin, end, c, out);
    }
  }
  for (; c + 8 * kLanes <= dim; c += 8 * kLanes) {
    SumBlock<Isa, kType, Floats, 8>(terms, begin, end, c, out);
  }
  if (c + 4 * kLanes <= dim) {
    SumBlock<Isa, kType, Floats, 4>(terms, begin, end, c, out);
    c += 4 * kLanes;
  }
  if (c + 2 * kLanes <= dim) {
    SumBlock<Isa, kType, Floats, 2>(terms, begin, end, c, out);
    c += 2 * kLanes;
  }
  // The last vector may overlap the one before it, and writes the same values there.
  for (; c < dim; c += kLanes) {
    SumBlock<Isa, kType, Floats, 1>(terms, begin, end, std::min(c, dim - kLanes), out);
  }
}

// A flat float32 sum's error grows with its length. So a long sum is cut into leaves, which are
// added in float64. Shorter leaves would be more accurate and slower.
inline constexpr int64_t kLongestFlatSum = 64;
inline constexpr int64_t kLeafTerms = 32;

// out[0 : dim] = the sum of terms [begin, end), where flat(first, last) sums a range into `out`.
template <typename Flat>
ES_INLINE void SumInLevels(int64_t begin, int64_t end, int64_t dim, float* out, const Flat& flat) {
  const bool is_short = end - begin <= kLongestFlatSum;
  const int64_t leaf = is_short ? kLongestFlatSum : kLeafTerms;
  std::array<double, kMaxDim> total;
  if (!is_short) std::fill_n(total.begin(), dim, 0.0);
  do {
    flat(begin, std::min(begin + leaf, end));
    if (is_short) return;
    for (int64_t c = 0; c < dim; ++c) total[c] += out[c];
    begin += leaf;
  } while (begin < end);
  for (int64_t c = 0; c < dim; ++c) out[c] = static_cast<float>(total[c]);
}

}  // namespace embedshard::kernels::cpu
