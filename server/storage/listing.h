#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/storage/table_partition.h"

namespace embedshard::server {

enum class Listed : uint8_t { kRows, kChangedRows, kCandidates };

// The arrays that say which slots are listed, and what their ids are. The device can reach them.
struct Roster {
  int64_t slots = 0;
  const uint32_t* only = nullptr;  // A bit for each slot. Null means all.
  const int64_t* ids = nullptr;    // This and the next are null in an indexed table.
  const kernels::SlotUsage* usage = nullptr;
};

// The table's own arrays, which are good for as long as the caller holds the device.
Roster RosterOf(TablePartition& table, Listed listed);

struct Listing {
  std::vector<int64_t> ids;  // Of the whole table.
  std::vector<int64_t> slots;
  // In a keyed table: the step of each id's latest update, and how many it has had.
  std::vector<uint32_t> stamps;
  std::vector<uint32_t> uses;
  int64_t next = 0;  // Where to go on from, or 0 at the end.
};

// Up to `limit` of this shard's ids, from `cursor` on. No queued work may write the roster.
absl::StatusOr<Listing> ListIds(const TablePartition& table, const Roster& roster, int64_t cursor,
                                int64_t limit, kernels::Backend& backend);

}  // namespace embedshard::server
