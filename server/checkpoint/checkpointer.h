#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "server/checkpoint/exporter.h"
#include "server/checkpoint/gate.h"
#include "server/checkpoint/last_save.h"
#include "server/checkpoint/leases.h"
#include "server/checkpoint/loader.h"
#include "server/checkpoint/shard_folder.h"
#include "server/checkpoint/snapshot.h"
#include "server/state/shard_state.h"
#include "server/store/file_checks.h"
#include "server/store/janitor.h"
#include "server/store/long_task.h"

namespace embedshard::server {

// One namespace's side of the Checkpoints service on a shard. That of kEveryNamespace only pauses,
// for a resize. Any thread may call it.
class Checkpointer {
 public:
  // What those of a shard share. It must outlive them.
  struct Shared {
    // With none, they refuse every call but an export and a pause for a resize.
    std::string directory;
    FileSystem& files;
    ShardState& state;
    ShardFolder& folder;
    Leases leases;
    std::function<absl::Status()> fence = absl::OkStatus;  // As in Store.
  };

  Checkpointer(Namespace space, Shared& shared);
  ~Checkpointer() { Stop(); }

  Gates& gates() { return gates_; }
  LastSave& last_save() { return last_save_; }

  // Learns what the directory has.
  absl::Status Survey();
  // Ends any lease, and waits for what was being done under it. The next save is a full one.
  void StepDown();

  // These are for a resize or an alter. The first fails unless the shard is still under this lease,
  // with nothing staged, and the second ends that.
  absl::Status CheckAtRest(uint64_t lease);
  void EndResizeLease();

  absl::Status Handle(const v1::PauseRequest& request, v1::PauseResponse& reply);
  absl::Status Handle(const v1::SaveRequest& request, v1::SaveResponse& reply);
  absl::Status Handle(const v1::ExportRequest& request, v1::ExportResponse& reply);
  absl::Status Handle(const v1::CommitRequest& request, v1::CheckpointInfo& reply);
  absl::Status Handle(const v1::VerifyRequest& request, v1::VerifyResponse& reply);
  absl::Status Handle(const v1::LoadRequest& request, v1::Progress& reply);
  absl::Status Handle(const v1::ResumeRequest& request, v1::ResumeResponse& reply);
  absl::Status Handle(const v1::ListCheckpointsRequest& request,
                      v1::ListCheckpointsResponse& reply);
  absl::Status Handle(const v1::DeleteCheckpointRequest& request,
                      v1::DeleteCheckpointResponse& reply);
  absl::Status Handle(const v1::CheckFilesRequest& request, v1::CheckFilesResponse& reply);
  absl::Status Handle(const v1::AuditRequest& request, v1::AuditResponse& reply);

  // Ends a lease that has not been renewed. Does not wait for a call that is under way.
  void Expire(Clock::time_point now);
  // Ends any lease, and waits for what was being done under it.
  void Stop();

  // These never wait.
  bool paused() const { return leased_since_.load() != Clock::time_point(); }  // Or saving().
  bool saving() const { return saving_; }  // From a snapshot, while updates go on.
  std::chrono::milliseconds present_pause() const;
  double paused_seconds() const;

  int64_t damaged_checkpoints() const;  // Counted by shard 0 alone.

 private:
  struct Lease {
    explicit Lease(uint64_t name) : id(name) {}

    const uint64_t id;
    Clock::time_point renewed;
    bool for_resize = false;
    bool for_export = false;
    bool still = false;  // No row changes any more.
    Positions wanted;    // How far other shards have come.
    std::stop_source stop;
    bool tidy = false;  // No earlier save has left files behind.
    uint64_t save_id = 0;
    std::unique_ptr<Snapshot> snapshot;
    v1::SaveResponse saved;
    bool committed = false;
    std::unique_ptr<Loader> loader;
    std::unique_ptr<Exporter> exporter;
    std::optional<LongTask> saving, verifying, loading;  // Last, as they use the rest.
  };

  absl::Status CheckEnabled() const;
  // Renews the lease, which must have brought the shard to a standstill.
  absl::Status Renew(uint64_t lease, bool for_export = false) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Starts the task unless it has been, and waits a little for it.
  absl::Status Pursue(std::optional<LongTask>& task, std::function<absl::Status(Pacer&)> work,
                      v1::Progress& progress) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckCaughtUp() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status BeginSave(const v1::SaveRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status WriteFiles(Lease& lease, Pacer& pacer);
  absl::Status Replace(Loader& loader, uint64_t epoch, Pacer& pacer);
  // Remembers how a step of a save went, unless the request was at fault, and passes that on.
  absl::Status NoteSave(const absl::Status& status);
  void SetBase(uint64_t id);
  void EndPause();
  void GoOnBesideSnapshot();
  void EndLease() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Namespace space_;
  const bool enabled_;
  ShardState& state_;
  Shard& shard_;
  Leases& leases_;
  Gates gates_;
  Store store_;
  LastSave last_save_;
  ShardFolder& folder_;
  FileChecks checks_;
  std::optional<Janitor> janitor_;  // On shard 0.

  std::atomic<uint64_t> base_ = 0;
  std::atomic<Clock::time_point> leased_since_;
  std::atomic<bool> saving_ = false;
  std::atomic<Clock::duration> paused_before_;
  Mutex mutex_;  // Calls under a lease take turns.
  std::optional<Lease> lease_ ABSL_GUARDED_BY(mutex_);
  uint64_t returned_ ABSL_GUARDED_BY(mutex_) = 0;  // The last lease that its client has ended.
};

}  // namespace embedshard::server
