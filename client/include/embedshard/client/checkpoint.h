#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "embedshard/client/table.h"

namespace embedshard {

struct Checkpoint {
  std::string name;
  int64_t time = 0;     // When it was made, in seconds since 1970.
  int shard_count = 0;  // Of the fleet that saved it.
  // Of all the files that it needs, and of those that it wrote itself.
  int64_t bytes = 0;
  int64_t written_bytes = 0;
  int increments = 0;                    // On top of a full checkpoint.
  std::map<std::string, int64_t> steps;  // By table.
  std::string damage;                    // If it is known to be damaged: how.
};

struct SaveOptions {
  // Writes only the rows that have changed since the fleet's last save or restore. It is a full
  // save all the same after a shard's restart, after 16 increments, or if that checkpoint is gone
  // or damaged.
  bool incremental = false;
  // Afterwards keeps only this many of the checkpoints whose names differ from this one's in no
  // more than their last number. Those that are empty or damaged do not count. 0 keeps all.
  int keep = 0;
  Progress progress;
};

}  // namespace embedshard
