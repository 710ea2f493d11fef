#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "client/transport/workspace.h"
#include "embedshard/v1/shard.pb.h"
#include "wire/payload.h"

namespace embedshard::client {

// A lookup that the shards hold, and whose rows come back in their replies to the client's next
// step. The lookup fills it in until it is kHeld, and the step from then until it is kArrived.
struct Ride {
  enum class Stage : uint8_t { kNew, kHeld, kArrived };

  struct ForShard {
    uint64_t held = 0;  // 0: the lookup has nothing for this shard.
    int64_t reply_bytes = 0;
    v1::LookupResponse reply;
    wire::Payload payload;
  };

  Workspace* const workspace;
  int64_t version = 0;  // Of the session in which it is held.
  std::vector<ForShard> shards;
  std::atomic<Stage> stage = Stage::kNew;
  // What Context::changes will be after the step, unless something else changes rows meanwhile.
  std::atomic<int64_t> changes = -1;
};

}  // namespace embedshard::client
