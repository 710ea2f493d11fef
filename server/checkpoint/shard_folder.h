#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "embedshard/v1/shard_state.pb.h"
#include "server/checkpoint/store.h"
#include "server/shard.h"
#include "server/writers.h"

namespace embedshard::server {

// One shard's own folder in the checkpoint directory, through which it knows at its start whether
// it has lost updates. `state` exists only from a clean stop to the next start. `serving` exists
// once the shard has had a table. The second without the first means that it needs a restore.
class ShardFolder {
 public:
  ShardFolder(const Store& store, Shard& shard, Writers& writers);

  // Call it first. Loads the state, or marks the shard as needing a restore.
  absl::Status Start();
  // Any thread may call these two: before the shard has a table, and before a restore changes it.
  absl::Status NoteServing();
  absl::Status DropState();
  // Saves the state, unless the shard needs a restore. Nothing may change it any more.
  absl::Status Stop();

 private:
  absl::StatusOr<v1::ShardState> ReadState() const;
  absl::Status Resume(const v1::ShardState& state);
  void NeedRestore(const std::string& why);
  std::string PathOf(const char* name) const { return store_.PathOf(folder_ + "/" + name); }

  const Store& store_;
  Shard& shard_;
  Writers& writers_;
  const std::string folder_;
  std::shared_ptr<void> lock_;
  std::mutex mutex_;
  bool serving_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace embedshard::server
