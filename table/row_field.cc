#include "table/row_field.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/check.h"
#include "kernels/rules/half.h"
#include "kernels/rules/update_rule.h"

namespace embedshard {

const char* NameOf(RowField field) {
  constexpr std::array kNames = {"weights", "accumulator", "exp_avg", "exp_avg_sq", "linear"};
  return kNames.at(static_cast<size_t>(field));
}

absl::StatusOr<FieldShape> ShapeOf(RowField field, const TableDefinition& definition) {
  if (field == RowField::kWeights) return FieldShape{definition.dtype, definition.dim};
  const StateShape state = StateShapeOf(definition.optimizer.kind, definition.dim);
  if (std::ranges::count(KindOf(definition.optimizer.kind).state, field) == 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "optimizer %s keeps no %s", NameOf(definition.optimizer.kind), NameOf(field)));
  }
  return FieldShape{DType::kFloat32, state.width};
}

std::vector<RowField> FieldsOf(const TableDefinition& definition) {
  std::vector<RowField> fields = KindOf(definition.optimizer.kind).state;
  fields.insert(fields.begin(), RowField::kWeights);
  return fields;
}

absl::Status CheckValues(RowField field, const ConstMatrixView& values, DType stored) {
  ES_RETURN_IF_ERROR(kernels::CheckFinite(values, NameOf(field)));
  const bool squares = field == RowField::kAccumulator || field == RowField::kExpAvgSq;
  const float highest = kernels::LargestValue(stored);
  if (!squares && kernels::LargestValue(values.dtype) <= highest) return absl::OkStatus();

  const float lowest = squares ? 0 : -highest;
  for (int64_t row = 0; row < values.rows; ++row) {
    for (int64_t col = 0; col < values.cols; ++col) {
      const float value =
          kernels::LoadElement(values.Row(row), values.dtype, col * values.col_stride);
      if (value < lowest || value > highest) {
        return absl::InvalidArgumentError(
            absl::StrFormat("%s[%d, %d] is %g, want a value in [%g, %g]", NameOf(field), row, col,
                            value, lowest, highest));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status CheckDistinct(IndexView ids) {
  int64_t ascending = 1;
  while (ascending < ids.size() && ids[ascending - 1] < ids[ascending]) ++ascending;
  if (ascending >= ids.size()) return absl::OkStatus();

  std::vector<std::pair<int64_t, int64_t>> sorted(ids.size());  // Each id, and its position.
  for (int64_t i = 0; i < ids.size(); ++i) sorted[i] = {ids[i], i};
  std::ranges::sort(sorted);
  const auto repeat = std::ranges::adjacent_find(sorted, {}, &std::pair<int64_t, int64_t>::first);
  if (repeat == sorted.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("ids[%d] is %d, as is ids[%d]; want distinct ids", repeat[1].second,
                      repeat[0].first, repeat[0].second));
}

}  // namespace embedshard
