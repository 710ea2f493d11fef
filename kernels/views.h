// Views of arrays that someone else owns, in host or device memory.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/host_device.h"

namespace embedshard {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16 };

EMBEDSHARD_HOST_DEVICE constexpr int SizeOf(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : 2;
}

// A matrix whose element (r, c) lies r * row_stride + c * col_stride elements after `data`.
// `data` need only be aligned to one element. A stride may be zero or negative.
template <typename Void>
struct BasicMatrixView {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t row_stride = cols;
  int64_t col_stride = 1;

  EMBEDSHARD_HOST_DEVICE Void* Row(int64_t row) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
    return static_cast<Byte*>(data) + row * row_stride * SizeOf(dtype);
  }

  // Of the elements alone.
  int64_t bytes() const { return rows * cols * SizeOf(dtype); }

  // Rows [begin, begin + count).
  BasicMatrixView Rows(int64_t begin, int64_t count) const {
    return {Row(begin), dtype, count, cols, row_stride, col_stride};
  }

  // Adds const, as a pointer conversion does.
  template <std::same_as<const void> To>
  EMBEDSHARD_HOST_DEVICE operator BasicMatrixView<To>() const {  // NOLINT(*-explicit-constructor)
    return {data, dtype, rows, cols, row_stride, col_stride};
  }
};
using MatrixView = BasicMatrixView<void>;
using ConstMatrixView = BasicMatrixView<const void>;

// Contiguous, aligned int32 or int64 values: ids or offsets.
class IndexView {
 public:
  IndexView() = default;
  IndexView(const int32_t* data, int64_t size) : data_(data), size_(size), wide_(false) {}
  IndexView(const int64_t* data, int64_t size) : data_(data), size_(size) {}

  // Views a std::vector, std::array or span of int32_t or int64_t.
  template <typename Container>
    requires std::signed_integral<typename Container::value_type>
  IndexView(const Container& values)  // NOLINT(google-explicit-constructor): as a span is.
      : IndexView(values.data(), static_cast<int64_t>(values.size())) {}

  EMBEDSHARD_HOST_DEVICE const void* data() const { return data_; }
  EMBEDSHARD_HOST_DEVICE int64_t size() const { return size_; }
  EMBEDSHARD_HOST_DEVICE bool empty() const { return size_ == 0; }
  EMBEDSHARD_HOST_DEVICE bool wide() const { return wide_; }  // True for int64.
  size_t bytes() const { return static_cast<size_t>(size_) * (wide_ ? 8 : 4); }

  EMBEDSHARD_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide_ ? static_cast<const int64_t*>(data_)[i] : static_cast<const int32_t*>(data_)[i];
  }

  // Values [begin, begin + size).
  IndexView Slice(int64_t begin, int64_t size) const {
    return wide_ ? IndexView(static_cast<const int64_t*>(data_) + begin, size)
                 : IndexView(static_cast<const int32_t*>(data_) + begin, size);
  }

  // The same view of a copy of the values that lies at `data`.
  IndexView At(const void* data) const {
    IndexView moved = *this;
    moved.data_ = data;
    return moved;
  }

 private:
  const void* data_ = nullptr;
  int64_t size_ = 0;
  bool wide_ = true;
};

}  // namespace embedshard
