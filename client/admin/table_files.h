// Moves a table's weights to and from a file on the client's host. Table's methods of these names
// say more.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "embedshard/client/table.h"

namespace embedshard::client {

absl::Status Export(const Table& table, const std::string& path, const Progress& progress);
absl::Status Import(const Table& table, const std::string& path, const std::string& tensor,
                    const Progress& progress);

// The rows or capacity, dim and type of a table that would just hold the file's weights.
absl::StatusOr<TableDefinition> DefinitionForFile(const std::string& path,
                                                  const std::string& tensor);

}  // namespace embedshard::client
