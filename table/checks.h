// Checks what a caller says of a table, and names the table in a failure.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "table/definition.h"

namespace embedshard {

// Puts "table 'NAME': " before the message of a failure, and keeps its code.
absl::Status InTable(const std::string& name, const absl::Status& status);
// Likewise, with the feature's place in its request.
absl::Status InFeature(const std::string& table, size_t feature, const absl::Status& status);

// INVALID_ARGUMENT unless a table can have this name.
absl::Status CheckName(const std::string& name);

// INVALID_ARGUMENT, naming the field, unless such a table can exist.
absl::Status CheckDefinition(const TableDefinition& definition);

// INVALID_ARGUMENT unless `lr` is finite and not negative.
absl::Status CheckFirstStep(int64_t step);
absl::Status CheckLearningRate(float lr);
absl::Status CheckGradientScale(float scale);

// ALREADY_EXISTS, naming the first field that differs. A wanted kAuto matches either sharding.
absl::Status CheckSameDefinition(const TableDefinition& existing, const TableDefinition& wanted);

// A field's name, and its two values as text.
struct Difference {
  std::string field;
  std::string before;
  std::string after;
};

std::vector<Difference> DifferencesOf(const TableDefinition& before, const TableDefinition& after);

// Each is INVALID_ARGUMENT, naming the field, unless a table can be changed so in place.
absl::Status CheckAlteration(const TableDefinition& before, const TableDefinition& after);
absl::StatusOr<TableDefinition> Altered(const TableDefinition& before, const Alteration& change);

}  // namespace embedshard
