// Compares checkpoints' files with their checksums, without loading them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "server/engine/shard.h"
#include "server/store/file_threads.h"
#include "server/store/store.h"

namespace embedshard::server {

// Reads them all, and records and returns what is wrong. Fails only if it is stopped.
absl::StatusOr<Damage> CheckFiles(std::span<const v1::SavedFile> files, const Store& store,
                                  kernels::Backend& backend, Pacer& pacer);

// The CheckFiles calls that are under way. Any thread may call it.
class FileChecks {
 public:
  FileChecks(const Store& store, Shard& shard);
  ~FileChecks();

  absl::Status Handle(const v1::CheckFilesRequest& request, v1::CheckFilesResponse& reply);
  // Gives up those that have not been asked about since `cutoff`.
  void Expire(Clock::time_point cutoff);

 private:
  struct Check;

  absl::StatusOr<std::shared_ptr<Check>> Start(const std::string& name) const;

  const Store& store_;
  Shard& shard_;
  Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Check>> checks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::server
