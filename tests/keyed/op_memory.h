// Device arrays for ops that a program gives straight to a shard. An op keeps its arrays alive.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "base/status_macros.h"
#include "server/engine/shard.h"

namespace embedshard::server {

inline absl::Status CopyOn(Shard& shard, const void* from, void* to, size_t bytes) {
  Timing timing;
  return shard.Hold({}, timing,
                    [&](wire::Work& work) { return work.backend().Copy(from, to, bytes); });
}

template <typename T>
absl::StatusOr<T*> NewArray(Shard& shard, int64_t count, Op& op) {
  T* array = nullptr;
  kernels::Carving carving;
  carving.Add(array, count);
  ES_ASSIGN_OR_RETURN(op.memory.emplace_back(), carving.Borrow(shard.pools().device()));
  return array;
}

inline absl::StatusOr<MatrixView> NewMatrix(Shard& shard, int64_t rows, int64_t cols, Op& op) {
  ES_ASSIGN_OR_RETURN(float* const data, NewArray<float>(shard, rows * cols, op));
  return MatrixView{.data = data, .rows = rows, .cols = cols};
}

inline absl::StatusOr<IndexView> Upload(Shard& shard, const std::vector<int64_t>& values, Op& op) {
  ES_ASSIGN_OR_RETURN(int64_t* const data, NewArray<int64_t>(shard, std::ssize(values), op));
  ES_RETURN_IF_ERROR(CopyOn(shard, values.data(), data, values.size() * sizeof(int64_t)));
  return IndexView(data, std::ssize(values));
}

// Its values are in [-1, 1], and depend only on the seed.
inline absl::StatusOr<MatrixView> RandomMatrix(Shard& shard, int64_t rows, int64_t cols,
                                               uint64_t seed, Op& op) {
  ES_ASSIGN_OR_RETURN(const MatrixView matrix, NewMatrix(shard, rows, cols, op));
  Timing timing;
  ES_RETURN_IF_ERROR(shard.Hold({}, timing, [&](wire::Work& work) {
    return work.backend().Initialize({.weights = matrix, .key = seed}, Initializer::Uniform(-1, 1));
  }));
  return matrix;
}

// Appends the values of a matrix from NewMatrix.
inline absl::Status Download(Shard& shard, const MatrixView& matrix, std::vector<float>& values) {
  const size_t before = values.size();
  values.resize(before + matrix.rows * matrix.cols);
  return CopyOn(shard, matrix.data, values.data() + before, matrix.bytes());
}

}  // namespace embedshard::server
