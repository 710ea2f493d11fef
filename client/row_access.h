// Reads and writes rows with their optimizer state. Table's methods of these names say more.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "client/table.h"

namespace embedshard::client {

absl::Status Read(const TableState& table, IndexView ids, const Rows& rows);
absl::Status Write(const TableState& table, IndexView ids, const ConstRows& rows);

absl::StatusOr<std::vector<int64_t>> ListIds(const TableState& table);

}  // namespace embedshard::client
