// Which partition holds an id, and in which of its rows.
#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/host_device.h"
#include "kernels/rules/random.h"

namespace embedshard::kernels {

// Spreads a table's ids over its partitions. Each block of `partitions` consecutive ids gives
// one id to every partition, rotated by a hash of the block's number. So the partitions are dense
// and equal in size, and sequential, strided and frequency-sorted ids all spread evenly. Ids must
// not be negative.
//
// A keyed table's ids are any 64-bit values, which a hash spreads. Its rows are named by their ids.
struct Placement {
  int32_t partitions = 1;
  bool keyed = false;

  EMBEDSHARD_HOST_DEVICE int64_t RowOf(int64_t id) const {
    return partitions == 1 || keyed ? id : id / partitions;
  }

  EMBEDSHARD_HOST_DEVICE int32_t PartitionOf(int64_t id) const {
    if (partitions == 1) return 0;
    if (keyed) return Rotation(id);
    const int32_t partition = static_cast<int32_t>(id % partitions) + Rotation(id / partitions);
    return partition < partitions ? partition : partition - partitions;
  }

  // The id in `row` of `partition`. In a partition's last row it may lie past the end of the table.
  EMBEDSHARD_HOST_DEVICE int64_t IdOf(int32_t partition, int64_t row) const {
    if (partitions == 1 || keyed) return row;
    const int32_t offset = partition - Rotation(row);
    return row * partitions + (offset < 0 ? offset + partitions : offset);
  }

  // The rows that each partition needs for a table of `ids` ids.
  int64_t RowsPerPartition(int64_t ids) const {
    return ids / partitions + (ids % partitions != 0 ? 1 : 0);
  }

  EMBEDSHARD_HOST_DEVICE int32_t Rotation(int64_t row) const {
    const uint64_t hash = Mix(static_cast<uint64_t>(row)) >> 32;
    return static_cast<int32_t>((hash * static_cast<uint64_t>(partitions)) >> 32);
  }
};

// The shard that holds a table which is placed whole.
constexpr int32_t OwnerOfTable(std::string_view name, int32_t shard_count) {
  return static_cast<int32_t>(TableKey(name, 0) % static_cast<uint64_t>(shard_count));
}

}  // namespace embedshard::kernels
