// Views of arrays that someone else owns, in host or device memory.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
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

// Room for contiguous, aligned int32 or int64 values, or no room at all.
class IndexOutput {
 public:
  IndexOutput() = default;
  IndexOutput(int32_t* data) : data_(data), wide_(false) {}  // NOLINT(*-explicit-constructor)
  IndexOutput(int64_t* data) : data_(data) {}                // NOLINT(*-explicit-constructor)
  IndexOutput(void* data, bool wide) : data_(data), wide_(wide) {}

  EMBEDSHARD_HOST_DEVICE void* data() const { return data_; }
  EMBEDSHARD_HOST_DEVICE bool wide() const { return wide_; }

  EMBEDSHARD_HOST_DEVICE void Set(int64_t i, int64_t value) const {
    if (wide_) {
      static_cast<int64_t*>(data_)[i] = value;
    } else {
      static_cast<int32_t*>(data_)[i] = static_cast<int32_t>(value);
    }
  }

  // The room from value `begin` on.
  IndexOutput From(int64_t begin) const {
    return {static_cast<char*>(data_) + begin * (wide_ ? 8 : 4), wide_};
  }

  // Values [begin, begin + size).
  IndexView View(int64_t begin, int64_t size) const {
    return wide_ ? IndexView(static_cast<const int64_t*>(data_) + begin, size)
                 : IndexView(static_cast<const int32_t*>(data_) + begin, size);
  }

 private:
  void* data_ = nullptr;
  bool wide_ = true;
};

// An id or none, in a form that kernels can read.
struct MaybeId {
  static MaybeId Of(std::optional<int64_t> id) { return {id.value_or(0), id.has_value()}; }
  EMBEDSHARD_HOST_DEVICE bool Is(int64_t other) const { return present && id == other; }

  int64_t id = 0;
  bool present = false;
};

}  // namespace embedshard
