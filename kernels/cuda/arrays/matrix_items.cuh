#pragma once

#include <cstdint>

#include "kernels/fault.h"
#include "kernels/rules/half.h"
#include "kernels/views.h"

namespace embedshard::kernels::cuda {

// A matrix as a sequence of items: 16 bytes each where its layout allows, else single elements.
struct MatrixItems {
  MatrixItems() = default;
  explicit MatrixItems(const ConstMatrixView& view) : matrix(view) {
    const int64_t size = SizeOf(matrix.dtype);
    if (matrix.col_stride == 1 && matrix.row_stride == matrix.cols) {
      matrix = {matrix.data, matrix.dtype, 1, matrix.rows * matrix.cols, 0};
    }
    const auto bits = reinterpret_cast<uintptr_t>(matrix.data) | (matrix.cols * size) |
                      (matrix.row_stride * size);
    if (matrix.col_stride == 1 && bits % sizeof(uint4) == 0) width = sizeof(uint4) / size;
    in_row = matrix.cols / width;
  }

  __host__ __device__ int64_t count() const { return matrix.rows * in_row; }

  __device__ const char* Address(int64_t item) const {
    const int64_t row = matrix.rows == 1 ? 0 : item / in_row;
    return static_cast<const char*>(matrix.Row(row)) +
           (item - row * in_row) * width * matrix.col_stride * SizeOf(matrix.dtype);
  }

  // Adding one to an exponent carries into the sign bit only if it is full.
  __device__ bool VectorIsFinite(int64_t item) const {
    const uint4 words = __ldg(reinterpret_cast<const uint4*>(Address(item)));
    const uint32_t exponents = matrix.dtype == DType::kFloat32   ? 0x7F800000
                               : matrix.dtype == DType::kFloat16 ? 0x7C007C00
                                                                 : 0x7F807F80;
    const uint32_t ones = exponents & ~(exponents << 1);
    const auto carry = [&](uint32_t word) { return (word & exponents) + ones; };
    return ((carry(words.x) | carry(words.y) | carry(words.z) | carry(words.w)) &
            (exponents + ones)) == 0;
  }

  __device__ Fault Examine(int64_t item) const {
    for (int i = 0; i < width; ++i) {
      const float value = LoadElement(Address(item), matrix.dtype, i);
      if (!isfinite(value)) {
        return {Fault::Kind::kNotFinite, item * width + i, __float_as_uint(value)};
      }
    }
    return {};
  }

  ConstMatrixView matrix;
  int64_t in_row = 0;
  int width = 1;  // Elements in an item.
};

}  // namespace embedshard::kernels::cuda
