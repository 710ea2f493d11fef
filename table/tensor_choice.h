// Tells which tensors of a safetensors file from any source are a table's weights and its ids.
// Failures are INVALID_ARGUMENT, and the caller adds the file's name.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "table/safetensors.h"

namespace embedshard {

// The matrix of floats called `name`. Empty takes "weight", "weights", or else the only one.
absl::StatusOr<const safetensors::Entry*> ChooseMatrix(std::span<const safetensors::Entry> entries,
                                                       const std::string& name);

// The vector of integers that says whose rows the matrix has, or null if the file has none. Fails
// where a tensor may be that and the names do not settle it: to ignore ids would misplace every
// row.
absl::StatusOr<const safetensors::Entry*> ChooseIds(std::span<const safetensors::Entry> entries,
                                                    const safetensors::Entry& matrix,
                                                    std::string_view file);

// The same where the user has named it.
absl::StatusOr<const safetensors::Entry*> IdsNamed(std::span<const safetensors::Entry> entries,
                                                   const safetensors::Entry& matrix,
                                                   const std::string& name);

}  // namespace embedshard
