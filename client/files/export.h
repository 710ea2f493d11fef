// Table::ExportWith and SavedCheckpoint::Export.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "client/session/table_state.h"
#include "embedshard/client/table.h"

namespace embedshard::client {

struct OpenedCheckpoint;

absl::StatusOr<Exported> Export(const TableState& table, const std::string& path,
                                const ExportOptions& options);
absl::StatusOr<Exported> Export(const OpenedCheckpoint& checkpoint, const std::string& table,
                                const std::string& path, const ExportOptions& options);

}  // namespace embedshard::client
