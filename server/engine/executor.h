// Runs ops on a device. The caller holds the device, and the ops' tables are allocated.
//
// RESOURCE_EXHAUSTED means that nothing was changed. After INTERNAL, no table can be trusted.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "server/engine/batch.h"
#include "server/engine/op.h"
#include "server/engine/tally.h"
#include "wire/work.h"

namespace embedshard::server {

absl::Status RunLookup(LookupOp& op, wire::Work& work);
// Waits for the device, unless the op still has its `stream` afterwards.
absl::Status RunUpdate(UpdateOp& op, kernels::PlanPool& plans, Tally& tally, wire::Work& work);

// Sets room aside for an update's new rows. If `squared_norms` is given, it gets each table's sum
// of squares of its rows' summed gradients, unscaled.
absl::Status RunStage(UpdateOp& op, std::vector<double>* squared_norms, kernels::PlanPool& plans,
                      wire::Work& work);

absl::Status RunRead(RowsOp& op, wire::Work& work);
absl::Status RunWrite(RowsOp& op, wire::Work& work);
// Fails as that would for want of room, and otherwise changes no row either.
absl::Status CheckRoomToWrite(RowsOp& op, wire::Work& work);

}  // namespace embedshard::server
