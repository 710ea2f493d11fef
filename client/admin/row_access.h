// Reads and writes rows with their optimizer state. Table's methods of these names say more.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/client/table.h"

namespace embedshard::client {

absl::Status Read(const TableState& table, IndexView ids, const Rows& rows);
absl::Status Write(const TableState& table, IndexView ids, const ConstRows& rows);

// Grows the table on all shards so that these distinct ids can be written, or fails and changes no
// row. Write does so itself; this is for ids that go in several writes of `weights`.
absl::Status MakeRoom(const TableState& table, IndexView ids);

absl::StatusOr<std::vector<int64_t>> ListIds(const TableState& table);

}  // namespace embedshard::client
