#pragma once

#include "client/session/session.h"
#include "client/update/update_messages.h"

namespace embedshard::client {

// Makes parts that a resize has turned away into the same for the layout of `next`. The number
// must take its turn, so an update that cannot be encoded there becomes a FAIL. Returns true if a
// shard may now lack the room for it.
bool Reroute(Session& next, Parts& parts);

// Makes a part one that fails its step.
void MakeFailure(const absl::Status& reason, Parts::ForShard& part);

}  // namespace embedshard::client
