#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "server/checkpoint/file_threads.h"
#include "server/checkpoint/snapshot.h"
#include "server/checkpoint/store.h"
#include "server/engine/shard.h"

namespace embedshard::server {

// Writes a snapshot into a folder of the store, and syncs it. The result has every table, and no
// progress.
absl::StatusOr<v1::SaveResponse> SaveTables(Shard& shard, const Snapshot& snapshot,
                                            const Store& store, const std::string& folder,
                                            Pacer& pacer);

}  // namespace embedshard::server
