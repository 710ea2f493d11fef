// Cuts work whose result does not depend on the cuts into tasks of about equal cost.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/batch.h"

namespace embedshard::kernels::cpu {

// The elements that a task touches. Smaller tasks balance better and cost more to hand out.
inline constexpr int64_t kTaskWork = 1 << 16;

// What one row costs, in elements: finding a row costs something however narrow it is.
inline int64_t RowWork(int64_t dim) { return dim + 16; }

inline int64_t RowsPerTask(int64_t dim) { return std::max<int64_t>(kTaskWork / RowWork(dim), 1); }

// Outputs [begin, end) of one feature.
struct Slice {
  int64_t feature = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

// Keeps its memory from one use to the next.
class Slices {
 public:
  void Clear();

  // Adds all outputs of `feature`, for rows of `dim`, and labels them `index`.
  void Add(const Feature& feature, int64_t index, int64_t dim);

  int64_t size() const { return std::ssize(slices_); }
  int64_t work() const { return work_; }
  const Slice& operator[](int64_t i) const { return slices_[i]; }

 private:
  std::vector<Slice> slices_;
  int64_t work_ = 0;
};

}  // namespace embedshard::kernels::cpu
