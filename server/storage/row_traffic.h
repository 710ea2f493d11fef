#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "server/storage/table_partition.h"
#include "wire/work.h"

namespace embedshard::server {

// Distinct rows of a table that has a cache, and their slots in it. The lists are on the device.
struct CachedRows {
  TablePartition* table;
  const int64_t* rows;
  const int32_t* slots;
  int64_t count;
};

enum class Toward : uint8_t { kCache, kHost };

// Enqueues the copies of whole rows between host memory and caches. Only the device can fail it.
absl::Status MoveRows(std::span<const CachedRows> lists, Toward toward, wire::Work& work);

}  // namespace embedshard::server
