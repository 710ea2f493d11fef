// What a primary sends one copy beside the shard's own changes.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <tuple>

#include "absl/status/status.h"
#include "server/replication/log.h"

namespace embedshard::server {

// Makes the target a follower, and returns once it has been sent all that the shard has. Changes go
// on meanwhile, but for the cut, at which keyed tables' ids are read. Adds the rows' bytes to
// `bytes`.
absl::Status Fill(int64_t term, ChangeLog::Target target, ChangeLog& log, ShardState& state,
                  std::atomic<int64_t>& bytes);

// Has the required followers compare some rows with the primary's, other rows each time. One thread
// at a time may call it.
class Comparer {
 public:
  Comparer(ChangeLog& log, Shard& shard) : log_(log), shard_(shard) {}

  absl::Status Next();

 private:
  ChangeLog& log_;
  Shard& shard_;
  size_t turn_ = 0;
  // By instance and partition. A restored copy has its original's instance, in another namespace.
  std::map<std::tuple<Namespace, uint64_t, int32_t>, int64_t> cursors_;
};

}  // namespace embedshard::server
