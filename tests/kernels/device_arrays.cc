#include "tests/kernels/device_arrays.h"

#include <algorithm>
#include <stdexcept>

#include "gtest/gtest.h"
#include "kernels/rules/half.h"

namespace embedshard::kernels {
namespace {

constexpr uint8_t kPoison = 0xFF;

// The row stride and the column stride.
std::pair<int64_t, int64_t> StridesOf(Layout layout, int64_t rows, int64_t cols) {
  switch (layout) {
    case Layout::kContiguous:
    case Layout::kUnaligned:
      return {cols, 1};
    case Layout::kPaddedByOne:
      return {cols + 1, 1};
    case Layout::kPaddedByEight:
      return {cols + 8, 1};
    case Layout::kRowsReversed:
      return {-cols, 1};
    case Layout::kTransposed:
      return {1, rows};
    case Layout::kReversed:
      return {-cols, -1};
    case Layout::kOneRow:
      return {0, 1};
    case Layout::kOneColumn:
      return {1, 0};
    case Layout::kOneValue:
      break;
  }
  return {0, 0};
}

}  // namespace

void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

void Transfer(Backend& backend, const void* from, void* to, size_t bytes) {
  Must(backend.Copy(from, to, bytes));
  Must(backend.Wait());
}

DeviceIndices::DeviceIndices(Backend& backend, const std::vector<int64_t>& values, bool wide) {
  if (wide) {
    wide_ = DeviceArray(backend, values);
    view_ = IndexView(wide_.data(), std::ssize(values));
  } else {
    narrow_ = DeviceArray(backend, std::vector<int32_t>(values.begin(), values.end()));
    view_ = IndexView(narrow_.data(), std::ssize(values));
  }
}

DeviceMatrix::DeviceMatrix(Backend& backend, DType dtype, int64_t rows, int64_t cols, Layout layout,
                           const std::vector<float>& values) {
  const auto [row_stride, col_stride] = StridesOf(layout, rows, cols);
  view_ = {nullptr, dtype, rows, cols, row_stride, col_stride};
  if (rows == 0) return;
  const int64_t down = (rows - 1) * row_stride;
  const int64_t across = (cols - 1) * col_stride;
  origin_ = (layout == Layout::kUnaligned ? 1 : 0) - std::min<int64_t>(down, 0) -
            std::min<int64_t>(across, 0);
  const int64_t size = origin_ + std::max<int64_t>(down, 0) + std::max<int64_t>(across, 0) + 1;
  std::vector<uint8_t> bytes(size * SizeOf(dtype), kPoison);
  for (int64_t row = 0; row < rows && !values.empty(); ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      StoreElement(bytes.data(), dtype, IndexOf(row, col), values.at(row * cols + col));
    }
  }
  bytes_ = DeviceArray(backend, bytes);
  view_.data = bytes_.data() + origin_ * SizeOf(dtype);
}

std::vector<float> DeviceMatrix::Read() const {
  std::vector<uint8_t> bytes = bytes_.Read();
  std::vector<float> values(view_.rows * view_.cols);
  const int size = SizeOf(view_.dtype);
  for (int64_t row = 0; row < view_.rows; ++row) {
    for (int64_t col = 0; col < view_.cols; ++col) {
      values[row * view_.cols + col] = LoadElement(bytes.data(), view_.dtype, IndexOf(row, col));
      std::fill_n(bytes.begin() + IndexOf(row, col) * size, size, kPoison);
    }
  }
  EXPECT_EQ(std::ranges::count(bytes, kPoison), std::ssize(bytes)) << "a gap was written to";
  return values;
}

float RoundTo(DType dtype, float value) {
  if (dtype == DType::kFloat16) return Float16::ToFloat(Float16::Nearest(value));
  if (dtype == DType::kBFloat16) return BFloat16::ToFloat(BFloat16::Nearest(value));
  return value;
}

}  // namespace embedshard::kernels
