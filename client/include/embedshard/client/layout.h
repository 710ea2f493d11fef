// Where a fleet's tables are, and how to change that. docs/resizing.md says more.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "embedshard/client/table.h"

namespace embedshard {

struct PartitionStatus {
  int shard = 0;
  int64_t rows = 0;   // In use.
  int64_t bytes = 0;  // On its shard's device and, with a GPU budget, in host memory.
  // Bytes of ids, rows and gradients in a second, since the last resize.
  double traffic = 0;
};

struct TablePlacement {
  std::string name;
  std::vector<PartitionStatus> partitions;
  std::string reason;  // Why it is cut as it is.
};

struct ResizeOptions {
  // The new fleet, as in FleetOptions. Empty means this one's, or its pattern.
  std::string addresses;
  // How many of those, which a pattern needs. 0 means all that are listed, or as many as now.
  int shards = 0;
  bool dry_run = false;  // Only plans.
  Progress progress;
};

struct Resized {
  std::vector<std::string> addresses;  // In the order of the shards.
  // Sorted by name. Those of other namespaces have that and a slash before it. Sizes and traffic
  // are as planned.
  std::vector<TablePlacement> tables;
  int64_t moved_bytes = 0;  // Of the partitions that are moved or split.
};

}  // namespace embedshard
