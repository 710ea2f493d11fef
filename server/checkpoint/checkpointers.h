#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "server/checkpoint/checkpointer.h"

namespace embedshard::server {

// A shard's side of the checkpoint directory: its own restarts, and a Checkpointer for each
// namespace. Any thread may call it.
class Checkpointers {
 public:
  // What holds up a namespace's calls. shard.proto's ShardInfo says more.
  struct Activity {
    bool paused = false;
    bool saving = false;
    std::chrono::milliseconds paused_for{0};
    int64_t last_checkpoint_time = 0;
  };

  // Over all namespaces, for the metrics.
  struct Totals {
    double paused_seconds = 0;
    int64_t last_checkpoint_time = 0;  // The earliest of those that have tables.
    int64_t damaged_checkpoints = 0;
    bool saves_fail = false;
  };

  // With no `directory` it keeps no state.
  Checkpointers(const std::string& directory, FileSystem& files, ShardState& state, int replica = 0,
                bool follows_resizes = true);

  // It lives as long as this does. Unless `may_add`, NOT_FOUND for one that has never been used.
  absl::StatusOr<Checkpointer*> Of(const Namespace& space, bool may_add = true);
  Checkpointer& every() const { return every_; }

  // These are ShardFolder's Start, JoinFleet, NoteServing and Stop.
  absl::Status LoadState(std::optional<uint64_t> incarnation = std::nullopt);
  uint64_t JoinFleet(uint64_t fleet) { return folder_.JoinFleet(fleet); }
  absl::Status NoteServing(const Namespace& space);
  absl::Status SaveState(const ShardFolder::Saved& as = {.alone = true});

  // These are for a shard with replicas. The first takes the copy's folder, and sets Store's fence.
  absl::StatusOr<ShardFolder::Saved> BeginAsCopy(std::function<absl::Status()> fence);
  bool HasServed() const { return enabled() && folder_.HasServed(); }
  absl::Status DropState() { return enabled() ? folder_.DropState() : absl::OkStatus(); }
  // Learns what another primary has saved.
  void TakeOver();

  // These are for a resize or an alter. The first two are Checkpointer's, the rest ShardFolder's.
  absl::Status CheckAtRest(const Namespace& scope, uint64_t lease);
  void EndResizeLease(const Namespace& scope);
  absl::Status ReadMembership() { return enabled() ? folder_.ReadMembership() : absl::OkStatus(); }
  // Waits until the shard's backups have the membership.
  void WriteMembership();
  void NoteEmpty();

  // These are Checkpointer's, for all.
  void StepDown();
  void Expire(Clock::time_point now);
  void Stop();

  // These never wait. The first two are true if they are of any namespace.
  bool paused() const { return shared_.leases.any(); }
  bool saving() const { return shared_.leases.any_live_snapshot(); }
  Activity ActivityOf(const Namespace& scope) const;
  Totals totals() const;

 private:
  using Map = std::map<Namespace, Checkpointer*>;

  bool enabled() const { return !shared_.directory.empty(); }
  Checkpointer& Add(const Namespace& space) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Map All() const;
  // The namespaces that the shard has, or has had, apart from the default one.
  void SurveyOthers();

  Shard& shard_;
  const Store root_;
  ShardFolder folder_;
  Checkpointer::Shared shared_;
  mutable Mutex mutex_;
  std::map<Namespace, std::unique_ptr<Checkpointer>> all_ ABSL_GUARDED_BY(mutex_);
  Checkpointer& default_;
  Checkpointer& every_;
};

}  // namespace embedshard::server
