// Which shard holds an id, and in which of its rows.
#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/host_device.h"
#include "kernels/random.h"

namespace embedshard::kernels {

// Spreads a table's ids over `parts` shards. Each block of `parts` consecutive ids gives one id to
// every part, rotated by a hash of the block's number. So the parts are dense and equal in size,
// and sequential, strided and frequency-sorted ids all spread evenly. Ids must not be negative.
//
// A keyed table's ids are any 64-bit values, which a hash spreads. Its rows are named by their ids.
struct Placement {
  int32_t parts = 1;
  bool keyed = false;

  EMBEDSHARD_HOST_DEVICE int64_t RowOf(int64_t id) const {
    return parts == 1 || keyed ? id : id / parts;
  }

  EMBEDSHARD_HOST_DEVICE int32_t PartOf(int64_t id) const {
    if (parts == 1) return 0;
    if (keyed) return Rotation(id);
    const int32_t part = static_cast<int32_t>(id % parts) + Rotation(id / parts);
    return part < parts ? part : part - parts;
  }

  // The id in `row` of `part`. In a part's last row it may lie past the end of the table.
  EMBEDSHARD_HOST_DEVICE int64_t IdOf(int32_t part, int64_t row) const {
    if (parts == 1 || keyed) return row;
    const int32_t offset = part - Rotation(row);
    return row * parts + (offset < 0 ? offset + parts : offset);
  }

  // The rows that each part needs for a table of `ids` ids.
  int64_t RowsPerPart(int64_t ids) const { return ids / parts + (ids % parts != 0 ? 1 : 0); }

  EMBEDSHARD_HOST_DEVICE int32_t Rotation(int64_t row) const {
    const uint64_t hash = Mix(static_cast<uint64_t>(row)) >> 32;
    return static_cast<int32_t>((hash * static_cast<uint64_t>(parts)) >> 32);
  }
};

// The shard that holds a table which is placed whole.
constexpr int32_t OwnerOfTable(std::string_view name, int32_t shard_count) {
  return static_cast<int32_t>(TableKey(name, 0) % static_cast<uint64_t>(shard_count));
}

}  // namespace embedshard::kernels
