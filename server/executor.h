// Runs jobs on a device. The caller holds the device, and the jobs' tables are allocated.
//
// RESOURCE_EXHAUSTED means that nothing was changed. After INTERNAL, no table can be trusted.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "proto/work.h"
#include "server/batch.h"
#include "server/jobs.h"

namespace embedshard::server {

absl::Status RunLookup(LookupJob& job, wire::Work& work);
absl::Status RunUpdate(UpdateJob& job, PlanPool& plans, wire::Work& work);

// Sets room aside for an update's new rows. If `squared_norms` is given, it gets each table's sum
// of squares of its rows' summed gradients, unscaled.
absl::Status RunStage(UpdateJob& job, std::vector<double>* squared_norms, PlanPool& plans,
                      wire::Work& work);

absl::Status RunRead(RowsJob& job, wire::Work& work);
absl::Status RunWrite(RowsJob& job, wire::Work& work);

}  // namespace embedshard::server
