#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/arrays/arrays.h"
#include "kernels/cpu/runtime/rows.h"

namespace embedshard::kernels::cpu {
namespace {

// Goes through floats, kMaxDim columns at a time.
template <typename Isa>
ES_INLINE void ConvertRow(const RowCopy& copy, const void* from, void* to) {
  std::array<float, kMaxDim> values;
  std::array<float, kMaxDim> held;
  for (int64_t first = 0; first < copy.to.cols; first += kMaxDim) {
    const int64_t count = std::min(kMaxDim, copy.to.cols - first);
    const void* const source =
        static_cast<const char*>(from) + first * copy.from.col_stride * SizeOf(copy.from.dtype);
    void* const target =
        static_cast<char*>(to) + first * copy.to.col_stride * SizeOf(copy.to.dtype);
    LoadRow<Isa>(source, copy.from.dtype, copy.from.col_stride, count, values.data());
    if (copy.add) {
      LoadRow<Isa>(target, copy.to.dtype, copy.to.col_stride, count, held.data());
      for (int64_t c = 0; c < count; ++c) values[c] += held[c];
    }
    StoreRow(values.data(), count, target, copy.to.dtype, copy.to.col_stride);
  }
}

template <typename Isa>
ES_INLINE void CopyRange(const RowCopy& copy, int64_t begin, int64_t end) {
  const auto from = [&](int64_t i) {
    return copy.from.Row(copy.from_rows.empty() ? i : copy.from_rows[i]);
  };
  const auto to = [&](int64_t i) {
    return copy.to.Row(copy.to_rows.empty() ? i : copy.to_rows[i]);
  };
  const bool dense = copy.from.col_stride == 1 && copy.to.col_stride == 1;
  const bool verbatim = dense && !copy.add && copy.from.dtype == copy.to.dtype;
  const int64_t from_bytes = copy.from.cols * SizeOf(copy.from.dtype);
  const int64_t to_bytes = copy.to.cols * SizeOf(copy.to.dtype);
  const int64_t ahead = RowsAhead(from_bytes);
  for (int64_t i = begin; i < end; ++i) {
    if (dense && i + ahead < end) {
      if (!copy.from_rows.empty()) PrefetchRow(from(i + ahead), from_bytes);
      if (!copy.to_rows.empty()) PrefetchRow(to(i + ahead), to_bytes);
    }
    if (verbatim) {
      CopyRow(from(i), to_bytes, to(i));
    } else {
      ConvertRow<Isa>(copy, from(i), to(i));
    }
  }
}

}  // namespace

void CopyRows(std::span<const RowCopy> copies, Workspace& workspace) {
  for (const RowCopy& copy : copies) {
    if (copy.to.cols == 0) continue;
    const int64_t rows = copy.count();
    const int64_t step = RowsPerTask(copy.to.cols);
    workspace.executor.Run((rows + step - 1) / step, rows * RowWork(copy.to.cols),
                           [&]<typename Isa>(Isa, int64_t i) {
                             CopyRange<Isa>(copy, i * step, std::min((i + 1) * step, rows));
                           });
  }
}

void CopyBlocks(std::span<const BlockCopy> copies, Workspace& workspace) {
  constexpr int64_t kStep = kTaskWork * sizeof(float);
  for (const BlockCopy& copy : copies) {
    workspace.executor.Run((copy.bytes + kStep - 1) / kStep, copy.bytes / 16,
                           [&](auto /*isa*/, int64_t i) {
                             std::memcpy(static_cast<char*>(copy.to) + i * kStep,
                                         static_cast<const char*>(copy.from) + i * kStep,
                                         std::min(kStep, copy.bytes - i * kStep));
                           });
  }
}

}  // namespace embedshard::kernels::cpu
