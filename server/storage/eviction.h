// Takes ids out of directories. All the directories of a call share its launches and its waits.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "server/storage/table_partition.h"
#include "wire/work.h"

namespace embedshard::server {

// After an update or a write: drops the rows and the candidates that have expired, then evicts down
// to the limits. A failure leaves the rest for the next time.
absl::Status TrimKeys(std::span<const std::shared_ptr<TablePartition>> tables, wire::Work& work);

// True if the cache holds more than its budget and than the latest call's rows.
bool IsOverBudget(TablePartition& table);
// Evicts the least recently used of those rows, and writes back any that have changed.
absl::Status TrimCaches(std::span<const std::shared_ptr<TablePartition>> tables, wire::Work& work);
// The same for a cache that cannot grow, until it is empty or has `spare` free slots.
absl::Status VacateCache(TablePartition& table, int64_t spare, wire::Work& work);

}  // namespace embedshard::server
