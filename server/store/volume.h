// Whether a checkpoint directory is on a file system that can keep checkpoints.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/store/file_system.h"

namespace embedshard::server {

// A save is committed by renaming a file over another, which most buckets cannot do. This tries it,
// and gives FAILED_PRECONDITION if only the rename fails. It only logs that if the directory has
// checkpoints, which must still be restored. A disk that is full or read-only passes.
absl::Status CheckVolume(FileSystem& files, const std::string& directory);

}  // namespace embedshard::server
