// The rows that a feature's ids name, as the Terms of sum_rows.h.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/batch.h"
#include "kernels/cpu/runtime/rows.h"

namespace embedshard::kernels::cpu {

struct IdTerms {
  // The address of a row to prefetch comes from an id, which must not itself be a miss.
  static constexpr int64_t kIdsAhead = 256;

  IdTerms(const TableView& table, const Feature& feature)
      : weights(static_cast<const char*>(table.weights.data)),
        row_bytes(table.weights.cols * SizeOf(table.weights.dtype)),
        ahead(RowsAhead(row_bytes)),
        padding_row(table.padding_row),
        ids(feature.ids),
        scales(feature.pooling == Pooling::kSum ? feature.id_weights : nullptr) {}

  const void* Row(int64_t i) const { return weights + ids[i] * row_bytes; }
  float Scale(int64_t i) const { return scales != nullptr ? scales[i] : 1; }
  bool Skips(int64_t i) const { return ids[i] == padding_row; }
  const void* Ahead(int64_t i) const { return Row(std::min(i + ahead, ids.size() - 1)); }

  // Prefetches the rows from `first` on that no Ahead(i) with i >= first gives.
  ES_INLINE void WarmUp(int64_t first) const {
    for (int64_t i = first; i < std::min(first + ahead, ids.size()); ++i) {
      PrefetchRow(Row(i), row_bytes);
    }
  }

  // Prefetches as many ids as [begin, end) has, from further on.
  ES_INLINE void PrefetchIdsAfter(int64_t begin, int64_t end) const {
    if (end + kIdsAhead > ids.size()) return;
    const int64_t width = ids.wide() ? sizeof(int64_t) : sizeof(int32_t);
    const char* const later = static_cast<const char*>(ids.data()) + (begin + kIdsAhead) * width;
    PrefetchRow(later, (end - begin) * width);
  }

  int64_t CountUnskipped(int64_t begin, int64_t end) const {
    int64_t count = end - begin;
    if (padding_row == kNoPadding) return count;
    for (int64_t i = begin; i < end; ++i) count -= Skips(i) ? 1 : 0;
    return count;
  }

  const char* weights;
  int64_t row_bytes;
  int64_t ahead;
  int64_t padding_row;
  IndexView ids;
  const float* scales;
};

// The same, for ids of a known type with no padding and no weights: a much shorter inner loop.
template <typename Id>
struct PlainIdTerms : IdTerms {
  explicit PlainIdTerms(const IdTerms& terms) : IdTerms(terms) {}

  const void* Row(int64_t i) const {
    return weights + static_cast<const Id*>(ids.data())[i] * row_bytes;
  }
  static float Scale(int64_t /*i*/) { return 1; }
  static bool Skips(int64_t /*i*/) { return false; }
  const void* Ahead(int64_t i) const { return Row(std::min(i + ahead, ids.size() - 1)); }
};

template <typename Function>
ES_INLINE void WithFastestTerms(const IdTerms& terms, const Function& function) {
  if (terms.scales != nullptr || terms.padding_row != kNoPadding) {
    function(terms);
  } else if (terms.ids.wide()) {
    function(PlainIdTerms<int64_t>(terms));
  } else {
    function(PlainIdTerms<int32_t>(terms));
  }
}

}  // namespace embedshard::kernels::cpu
