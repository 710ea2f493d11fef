#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "embedshard/v1/shard_state.pb.h"
#include "server/checkpoint/last_save.h"
#include "server/state/shard_state.h"
#include "server/store/store.h"

namespace embedshard::server {

// One shard's own folder in the checkpoint directory, through which it knows at its start whether
// it has lost updates. `state` exists only from a clean stop to the next start. `serving`, or
// `serving-NAMESPACE`, exists once that has had a table. Without a state, those need a restore.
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
  ShardFolder(const Store& store, ShardState& state, int replica, bool follows_resizes);

  // Call it before the shard serves. Loads the state, or marks the shard as needing a restore.
  // A copy gives the incarnation as which it is to go on. `last_save` is the default namespace's.
  absl::Status Start(std::optional<uint64_t> incarnation, LastSave& last_save);
  // These change nothing.
  absl::StatusOr<Saved> FindSaved() const;
  bool HasServed() const { return !ListServing().value_or(std::vector<Namespace>()).empty(); }

  // Any thread may call these two: before the shard has a table, and before a restore changes it.
  absl::Status NoteServing(const Namespace& space);
  absl::Status DropState();
  // The shard has nothing to lose there, as after it has left the fleet.
  void NoteEmpty(const Namespace& scope);
  // Shard 0 records the membership for all, which a shard that has no state goes by.
  void WriteMembership();
  // Takes that up, if it is later than the shard's and of the fleet that the shard was started for.
  absl::Status ReadMembership();
  // Any thread may call these too. Gives the shard this fleet unless it has one, and returns its
  // own.
  uint64_t JoinFleet(uint64_t fleet);
  // Makes again what the directory has lost under the running shard.
  absl::Status Repair();
  // For a namespace's checkpoints, so that it outlasts a crash.
  absl::Status MakeFolderOf(const Namespace& space) const;
  // The name that shard 0 has given the directory, or 0. Fails if the shard's folder is not there.
  absl::StatusOr<uint64_t> ReadDirectoryName() const;

  // Saves the state of the namespaces that need no restore. Nothing may change it any more.
  absl::Status Stop(const Saved& as, const LastSave& last_save);

 private:
  absl::StatusOr<v1::ShardState> ReadState() const;
  absl::Status TakeUp(const v1::Membership& membership);
  absl::Status Claim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::vector<Namespace>> ListServing() const;
  std::string ServingPathOf(const Namespace& space) const;
  absl::Status WriteServing(const Namespace& space) const;
  absl::Status Resume(const v1::ShardState& state);
  void NeedRestore(const Namespace& space, const std::string& why);
  // Returns the rest.
  absl::StatusOr<std::vector<SharedTable>> DropLostTables();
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

  const bool follows_resizes_;
  const std::string shared_folder_;
  const std::string folder_;
  Mutex mutex_;
  std::shared_ptr<void> lock_ ABSL_GUARDED_BY(mutex_);
  std::set<Namespace> serving_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::server
