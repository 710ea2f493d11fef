// Sets a table's weights from a file on the client's host. Table::Import says more.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "embedshard/client/table.h"

namespace embedshard::client {

absl::Status Import(const Table& table, const std::string& path, const ImportOptions& options);

// The rows or capacity, dim and type of a table for the file's weights. A keyed one has room to
// grow.
absl::StatusOr<TableDefinition> DefinitionForFile(const std::string& path,
                                                  const ImportOptions& options);

}  // namespace embedshard::client
