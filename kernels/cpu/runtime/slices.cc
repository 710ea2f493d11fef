#include "kernels/cpu/runtime/slices.h"

namespace embedshard::kernels::cpu {

void Slices::Clear() {
  slices_.clear();
  work_ = 0;
}

void Slices::Add(const Feature& feature, int64_t index, int64_t dim) {
  const int64_t outputs = feature.outputs();
  if (outputs <= 0) return;
  // The rows that are read or written for all outputs before `output`.
  const auto rows_before = [&](int64_t output) {
    return feature.pooling == Pooling::kNone ? output : output + feature.offsets[output];
  };
  const int64_t rows = RowsPerTask(dim);
  for (int64_t begin = 0; begin < outputs;) {
    const int64_t goal = rows_before(begin) + rows;
    int64_t end = begin + 1;
    for (int64_t last = std::min(begin + rows, outputs); end < last;) {
      const int64_t middle = end + (last - end) / 2;
      if (rows_before(middle) < goal) {
        end = middle + 1;
      } else {
        last = middle;
      }
    }
    slices_.push_back({index, begin, end});
    begin = end;
  }
  work_ += rows_before(outputs) * RowWork(dim);
}

}  // namespace embedshard::kernels::cpu
