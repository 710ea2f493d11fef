// How much memory a partition of a table takes.
#pragma once

#include <cstdint>
#include <optional>

#include "table/definition.h"

namespace embedshard {

// A directory spends this on each id.
inline constexpr int64_t kIndexBytesPerSlot = 28;

// On a shard's device, and in the pinned host memory beside a GPU.
struct Bytes {
  Bytes operator+(const Bytes& more) const { return {device + more.device, host + more.host}; }
  Bytes operator-(const Bytes& less) const { return {device - less.device, host - less.host}; }
  bool FitsIn(const Bytes& room) const { return device <= room.device && host <= room.host; }
  int64_t total() const { return device + host; }

  int64_t device = 0;
  int64_t host = 0;
};

// Of each of a table's partitions, which are alike. The default is that of no partition.
struct Footprint {
  static Footprint Of(const TableDefinition& definition, int32_t partitions, bool on_gpu);

  // About what it takes to hold this many ids, if it is keyed, and otherwise all.
  Bytes For(int64_t keys, int64_t candidates = 0) const;
  Bytes WhenFull() const { return For(rows, most_candidates); }
  // That the kernels can address.
  int64_t most_rows() const;

  int64_t rows = 0;  // Its share of the rows, or of the capacity.
  int64_t row_bytes = 0;
  bool keyed = false;
  int64_t most_candidates = 0;        // That wait for admission.
  std::optional<int64_t> cache_rows;  // Set if a GPU budget keeps the rest in host memory.
};

}  // namespace embedshard
