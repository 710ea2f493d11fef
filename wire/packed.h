#pragma once

#include <cstdint>

#include "kernels/batch.h"
#include "kernels/views.h"

namespace embedshard::wire {

// Cuts a packed output, or its gradient, into those of its features, which it is given in order.
template <typename View>
class PackedSlicer {
 public:
  explicit PackedSlicer(const View& whole) : whole_(whole) {}

  View Next(const kernels::Feature& feature, int64_t dim) {
    const bool pooled = feature.pooling != Pooling::kNone;
    View slice = whole_;
    slice.rows = feature.outputs();
    slice.cols = dim;
    if (whole_.data != nullptr) {
      View steps = whole_;
      if (pooled) steps.row_stride = whole_.col_stride;
      slice.data = steps.Row(done_);
    }
    done_ += pooled ? dim : slice.rows;
    return slice;
  }

 private:
  const View whole_;
  int64_t done_ = 0;  // Columns if the features are pooled, and otherwise rows.
};

}  // namespace embedshard::wire
