// Turns packed requests into the ops that decode.h makes of others. Their messages have one entry
// for all features, so a step costs little more for many tables than for few.
#pragma once

#include "absl/status/statusor.h"
#include "embedshard/v1/shard.pb.h"
#include "server/engine/op.h"
#include "server/engine/shard.h"
#include "server/request/packings.h"
#include "server/request/tickets.h"
#include "wire/door.h"

namespace embedshard::server {

// Gives the op one output, with no memory. `handover` may be null.
absl::StatusOr<LookupOp> DecodePacked(const v1::LookupRequest& request,
                                      const wire::Payload& payload, const wire::Handover* handover,
                                      Packings& packings, Shard& shard, Timing& timing);
// For when that output has memory: replaces it with one for each feature.
void UnpackOutput(LookupOp& op);

// Uses up the request's ticket. OUT_OF_RANGE if it is unknown.
absl::StatusOr<UpdateOp> DecodePacked(const v1::UpdateRequest& request,
                                      const wire::Payload& payload, Tickets& tickets, Shard& shard,
                                      Timing& timing);

}  // namespace embedshard::server
