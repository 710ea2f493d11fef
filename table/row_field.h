// The arrays that make up a table's rows, and what may be written to them.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/views.h"
#include "table/definition.h"
#include "table/optimizers.h"

namespace embedshard {

inline constexpr std::array kRowFields = {RowField::kWeights, RowField::kAccumulator,
                                          RowField::kExpAvg, RowField::kExpAvgSq,
                                          RowField::kLinear};

// How a table stores a field.
struct FieldShape {
  int64_t RowBytes() const { return width * SizeOf(dtype); }

  DType dtype = DType::kFloat32;
  int64_t width = 0;
};

// One field of some rows.
struct FieldValues {
  RowField field = RowField::kWeights;
  MatrixView values;
};

const char* NameOf(RowField field);

// INVALID_ARGUMENT if the table's optimizer keeps no such field.
absl::StatusOr<FieldShape> ShapeOf(RowField field, const TableDefinition& definition);

// Those that the table has, in the order of kRowFields.
std::vector<RowField> FieldsOf(const TableDefinition& definition);

// Every value is finite as `stored`, and not negative in a field whose square root is taken.
absl::Status CheckValues(RowField field, const ConstMatrixView& values, DType stored);

// No id occurs twice.
absl::Status CheckDistinct(IndexView ids);

}  // namespace embedshard
