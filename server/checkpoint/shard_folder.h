#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "embedshard/v1/shard_state.pb.h"
#include "server/checkpoint/last_save.h"
#include "server/checkpoint/store.h"
#include "server/state/shard_state.h"

namespace embedshard::server {

// One shard's own folder in the checkpoint directory, through which it knows at its start whether
// it has lost updates. `state` exists only from a clean stop to the next start. `serving` exists
// once the shard has had a table. The second without the first means that it needs a restore.
// A state that has been loaded is listed outside the folder, so an older copy of it is known too.
//
// Each further copy of the shard has a folder within that, for its own `state` and lock.
class ShardFolder {
 public:
  // Whose state is in the folder.
  struct Saved {
    uint64_t incarnation = 0;    // 0: there is none that can be used.
    bool alone = false;          // No other copy was in step.
    int64_t record_version = 0;  // 0 if the shard had no replicas.
  };

  // `follows_resizes` is the flag.
  ShardFolder(const Store& store, ShardState& state, LastSave& last_save, int replica,
              bool follows_resizes);

  // Call it before the shard serves. Loads the state, or marks the shard as needing a restore.
  // Returns the directory's checkpoints. A copy gives the incarnation as which it is to go on.
  absl::StatusOr<std::vector<Store::Entry>> Start(std::optional<uint64_t> incarnation);
  // These change nothing.
  absl::StatusOr<Saved> FindSaved() const;
  bool HasServed() const { return store_.files().Size(SharedPathOf("serving")).ok(); }
  // Lists the checkpoints, and notes the time of the latest.
  absl::StatusOr<std::vector<Store::Entry>> Survey();

  // Any thread may call these two: before the shard has a table, and before a restore changes it.
  absl::Status NoteServing();
  absl::Status DropState();
  // For a shard that has left the fleet, or has not joined it after all: it has nothing to lose.
  void NoteEmpty();
  // Shard 0 records the membership for all, which a shard that has no state goes by.
  void WriteMembership();
  // Takes that up, if it is later than the shard's and of the fleet that the shard was started for.
  absl::Status ReadMembership();
  // Any thread may call these too. Gives the shard this fleet unless it has one, and returns its
  // own.
  uint64_t JoinFleet(uint64_t fleet);
  // Makes again what the directory has lost under the running shard.
  absl::Status Repair();
  // The name that shard 0 has given the directory, or 0. Fails if the shard's folder is not there.
  absl::StatusOr<uint64_t> ReadDirectoryName() const;

  // Saves the state, unless the shard needs a restore. Nothing may change it any more.
  absl::Status Stop(const Saved& as);

 private:
  absl::StatusOr<v1::ShardState> ReadState() const;
  absl::Status TakeUp(const v1::Membership& membership);
  absl::Status Claim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status WriteServing() const;
  absl::Status Resume(const v1::ShardState& state);
  void NeedRestore(const std::string& why, const Store::Entry* latest);
  std::string SpentPathOf(const v1::ShardState& state) const;
  std::string SpentPathOf(uint64_t name) const;
  // Of a file that holds one random name. Reading gives 0 if it does not.
  uint64_t ReadName(const std::string& path) const;
  void WriteName(const std::string& path, uint64_t name) const;
  void WriteNote(const std::string& path, const std::string& bytes) const;
  std::string PathOf(const char* name) const { return store_.PathOf(folder_ + "/" + name); }

  std::string SharedPathOf(const char* name) const {
    return store_.PathOf(shared_folder_ + "/" + name);
  }

  const Store& store_;
  ShardState& state_;
  Shard& shard_;
  LastSave& last_save_;
  const bool follows_resizes_;
  const std::string shared_folder_;
  const std::string folder_;
  Mutex mutex_;
  std::shared_ptr<void> lock_ ABSL_GUARDED_BY(mutex_);
  bool serving_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace embedshard::server
