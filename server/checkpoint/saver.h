#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "server/checkpoint/snapshot.h"
#include "server/engine/shard.h"
#include "server/store/file_threads.h"
#include "server/store/store.h"
#include "wire/stored/data_file.h"

namespace embedshard::server {

// Is given a file's entry, its tensors and its bytes, on several threads at once.
using FileSink = std::function<absl::Status(v1::SavedFile&, const DataFile&, std::string_view)>;

// Passes on the files that SaveTables would write.
absl::Status ReadSnapshot(Shard& shard, const Snapshot& snapshot, const FileSink& sink,
                          Pacer& pacer);

// Writes a snapshot into a folder of the store, and syncs it. The result has every table, and no
// progress.
absl::StatusOr<v1::SaveResponse> SaveTables(Shard& shard, const Snapshot& snapshot,
                                            const Store& store, const std::string& folder,
                                            Pacer& pacer);

}  // namespace embedshard::server
