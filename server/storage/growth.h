// Grows tables. In a fleet, an update that one shard has no memory for is half a step. So tables
// grow beforehand, in a call that may fail, and always leave memory for the update to work in.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "server/storage/table_partition.h"

namespace embedshard::server {

// Free slots of a table that are kept for an update which is yet to come.
class Promise {
 public:
  Promise(std::shared_ptr<TablePartition> table, int64_t keys, int64_t cache_slots);
  Promise(const Promise&) = delete;
  Promise& operator=(const Promise&) = delete;
  ~Promise() { Release(); }

  void Release();

 private:
  const std::shared_ptr<TablePartition> table_;
  int64_t keys_;
  int64_t cache_slots_;
};

// Some growth in one call. Only the holder of the device may call it, and should let it go before
// allocating anything else.
class Growth {
 public:
  // The tables of a fleet leave `working_bytes` free, or if `urgent` only as long as they can.
  Growth(kernels::Backend& backend, int64_t working_bytes, bool urgent)
      : backend_(backend), working_bytes_(working_bytes), urgent_(urgent) {}

  // Gives one of the table's directories `spare` free slots, of which later calls may well want
  // `missing` again. Slots that are on loan must not be inserted afterwards.
  absl::Status Make(TablePartition& table, Directory& directory, int64_t spare, int64_t missing);

 private:
  absl::Status Grow(TablePartition& table, Directory& directory, int64_t slots);
  absl::Status HoldWorkingMemory(const TablePartition& table, int64_t slots);

  kernels::Backend& backend_;
  const int64_t working_bytes_;
  const bool urgent_;
  kernels::Buffer working_;
};

// Empty if the tables will fit when all are full. Otherwise a warning about the one just created.
std::string WarnOfOutgrowing(const TablePartition& created,
                             std::span<const std::shared_ptr<TablePartition>> tables,
                             const kernels::Backend& backend, const kernels::MemoryUsage& usage);

}  // namespace embedshard::server
