#pragma once

#include "absl/status/statusor.h"
#include "embedshard/v1/shard_state.pb.h"
#include "server/writers.h"

namespace embedshard::server {

// Carries the record of what has been applied across a restart, so that a part which is sent again
// afterwards is still known for a repeat.
class Ledger {
 public:
  // The writers have been drained.
  static absl::StatusOr<v1::Ledger> Save(const Writers& writers);
  // The shard has the tables that it had, and `writers` is new.
  static absl::Status Load(const v1::Ledger& ledger, Writers& writers);

 private:
  static absl::Status SaveGroup(const Group& group, Clock::time_point stopped, Shard& shard,
                                v1::Ledger::Group& message);
  static absl::Status LoadGroup(const v1::Ledger::Group& message, Shard& shard, Group& group);
};

}  // namespace embedshard::server
