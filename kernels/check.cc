#include "kernels/check.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "base/status_macros.h"
#include "kernels/fault.h"
#include "kernels/rules/half.h"

namespace embedshard::kernels {
namespace {

// Good input is the common case, so each check first makes a pass with no early exit, which
// vectorizes, and looks for the position only if that pass fails.

template <typename Id>
bool AllInRange(const Id* ids, int64_t count, int64_t rows) {
  // The sign bit is set by an id below 0 or above rows - 1.
  uint64_t signs = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto id = static_cast<uint64_t>(static_cast<int64_t>(ids[i]));
    signs |= id | (static_cast<uint64_t>(rows) - 1 - id);
  }
  return signs >> 63 == 0;
}

template <typename Id>
bool PassesQuickly(const IdCheck& check, const Id* ids) {
  const int64_t count = check.ids.size();
  if (check.placement.partitions != 1) return false;
  if (!check.placement.keyed && !AllInRange(ids, count, check.id_limit)) return false;
  if (check.rows.data() != nullptr && check.rows.data() != ids) {
    for (int64_t i = 0; i < count; ++i) check.rows.Set(i, ids[i]);
  }
  return true;
}

template <typename Bits>
bool NoExponentIsFull(const void* data, int64_t count, Bits exponent) {
  Bits full = 0;
  for (int64_t i = 0; i < count; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, static_cast<const char*>(data) + i * sizeof(Bits), sizeof(Bits));
    full |= static_cast<Bits>((bits & exponent) == exponent);
  }
  return full == 0;
}

bool AllFinite(const void* data, DType dtype, int64_t count) {
  if (dtype == DType::kFloat32) return NoExponentIsFull<uint32_t>(data, count, kInfinityBits);
  return NoExponentIsFull<uint16_t>(data, count, dtype == DType::kFloat16 ? 0x7C00 : 0x7F80);
}

Fault FirstFault(const IdCheck& check, BagLengths& /*lengths*/) {
  if (check.ids.wide() ? PassesQuickly(check, static_cast<const int64_t*>(check.ids.data()))
                       : PassesQuickly(check, static_cast<const int32_t*>(check.ids.data()))) {
    return {};
  }
  for (int64_t i = 0; i < check.ids.size(); ++i) {
    if (const Fault fault = Examine(check, i); fault.found()) return fault;
  }
  return {};
}

Fault FirstFault(const OffsetCheck& check, BagLengths& lengths) {
  BagLengths seen = NoLengths(check);
  for (int64_t i = 0; i < check.offsets.size(); ++i) {
    if (const Fault fault = Examine(check, i, seen); fault.found()) return fault;
  }
  lengths = seen;
  return {};
}

Fault FirstFault(const FiniteCheck& check, BagLengths& /*lengths*/) {
  const ConstMatrixView& matrix = check.matrix;
  const bool dense_rows = matrix.col_stride == 1;
  if (dense_rows && matrix.row_stride == matrix.cols &&
      AllFinite(matrix.data, matrix.dtype, matrix.rows * matrix.cols)) {
    return {};
  }
  for (int64_t row = 0; row < matrix.rows; ++row) {
    if (dense_rows && AllFinite(matrix.Row(row), matrix.dtype, matrix.cols)) continue;
    for (int64_t col = 0; col < matrix.cols; ++col) {
      const float value = LoadElement(matrix.Row(row), matrix.dtype, col * matrix.col_stride);
      if (!std::isfinite(value)) {
        return {Fault::Kind::kNotFinite, row * matrix.cols + col, std::bit_cast<uint32_t>(value)};
      }
    }
  }
  return {};
}

}  // namespace

Verdict CheckOnHost(const ArrayCheck& check) {
  Verdict verdict{.status = CheckShape(check), .lengths = {}};
  if (!verdict.status.ok()) return verdict;
  const Fault fault =
      std::visit([&](const auto& typed) { return FirstFault(typed, verdict.lengths); }, check);
  verdict.status = Describe(check, fault);
  return verdict;
}

absl::Status CheckIds(IndexView ids, int64_t rows) {
  return CheckOnHost(IdCheck{.ids = ids, .id_limit = rows}).status;
}

absl::StatusOr<BagLengths> CheckOffsets(IndexView offsets, int64_t id_count) {
  const Verdict verdict = CheckOnHost(OffsetCheck{.offsets = offsets, .id_count = id_count});
  ES_RETURN_IF_ERROR(verdict.status);
  return verdict.lengths;
}

absl::Status CheckFinite(const ConstMatrixView& matrix, std::string_view what) {
  return CheckOnHost(FiniteCheck{matrix, what}).status;
}

}  // namespace embedshard::kernels
