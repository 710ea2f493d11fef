#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/storage/table_partition.h"

namespace embedshard::server {

enum class Listed : uint8_t { kRows, kChangedRows, kCandidates };

struct Listing {
  std::vector<int64_t> ids;  // Of the whole table.
  // In a keyed table: the step of each id's latest update, and how many it has had.
  std::vector<uint32_t> stamps;
  std::vector<uint32_t> uses;
  int64_t next = 0;  // Where to go on from, or 0 at the end.
};

// Up to `limit` of this shard's ids, from `cursor` on. The caller holds the device, which is idle.
absl::StatusOr<Listing> ListIds(TablePartition& table, Listed listed, int64_t cursor, int64_t limit,
                                kernels::Backend& backend);

}  // namespace embedshard::server
