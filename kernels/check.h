// The checks that input must pass before a kernel sees it. A failure is INVALID_ARGUMENT and names
// the position and the value; the caller adds the table.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/array_check.h"

namespace embedshard::kernels {

// These read host memory. Backend::Check gives the same verdicts on its device's.
Verdict CheckOnHost(const ArrayCheck& check);
absl::Status CheckIds(IndexView ids, int64_t rows);
absl::StatusOr<BagLengths> CheckOffsets(IndexView offsets, int64_t id_count);
absl::Status CheckFinite(const ConstMatrixView& matrix, std::string_view what);

}  // namespace embedshard::kernels
