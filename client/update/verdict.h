#pragma once

#include <span>

#include "absl/status/status.h"
#include "client/session/session.h"
#include "embedshard/v1/shard.pb.h"

namespace embedshard::client {

// What the shards' replies to one part come to.
struct Verdict {
  absl::Status error;
  bool ends = false;
  bool partly_staged = false;  // Some shards hold an update that others have refused.
};

// There is a call and a reply for each shard. The error answers MayHaveBeenApplied. `only_holds` is
// true if no shard can apply the part until this rank sends another.
Verdict Judge(const Session& session, std::span<const ShardCall> calls,
              std::span<const v1::PartResponse> replies, bool alone, bool only_holds);

}  // namespace embedshard::client
