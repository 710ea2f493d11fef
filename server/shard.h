#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "proto/lineage.h"
#include "proto/task_queue.h"
#include "proto/work.h"
#include "server/batch.h"
#include "server/jobs.h"
#include "server/limits.h"
#include "server/table.h"

namespace embedshard::server {

// Whether a shard's rows are the ones that its clients think. shard.proto's ShardInfo says more.
struct Standing {
  uint64_t epoch = 0;
  bool restored = false;
  std::string needs_restore;
  bool loading = false;
  uint64_t fleet = 0;
  std::vector<uint64_t> runs;  // Never empty.

  int64_t last_checkpoint_time = 0;
  int64_t damaged_checkpoints = 0;  // Counted by shard 0 alone.
  absl::Status last_save;
};

// One shard's tables and its device. Any thread may call it. The calls that take a Timing wait
// their turn to hold the device, and add to the Timing; the others never wait for it.
//
// A failure other than INTERNAL changes nothing. After INTERNAL, every job is refused with it.
class Shard {
 public:
  // `on_failure` is called once if the device fails.
  Shard(ShardId id, std::unique_ptr<kernels::Backend> backend, const Limits& limits,
        std::function<void(const absl::Status&)> on_failure);

  ShardId id() const { return id_; }
  const Limits& limits() const { return limits_; }
  // For the calls that any thread may make.
  kernels::Backend& backend() const { return *backend_; }
  wire::Pools& pools() { return pools_; }
  bool idle() const { return users_ == 0; }

  // OK until the device fails.
  absl::Status health() const;
  // Passes on the result of a call to the back end, and takes INTERNAL as the device's failure.
  absl::Status Watch(const absl::Status& status);

  Standing standing() const;
  void ChangeStanding(absl::FunctionRef<void(Standing&)> change);
  // OK if a call that expects this epoch, or any if it is 0, may touch the tables.
  absl::Status CheckCurrent(uint64_t epoch) const;
  uint64_t epoch() const;
  // DATA_LOSS if a client has been served by a later process than these rows come from.
  absl::Status CheckNotRolledBack(wire::Lineage seen) const;
  wire::Lineage lineage() const;

  // An `instance` of 0 matches any.
  absl::StatusOr<std::shared_ptr<Table>> Find(const std::string& name, uint64_t instance) const;
  std::vector<std::shared_ptr<Table>> Tables() const;  // Sorted by name.

  // Returns the table that has the name if its definition is the same. `instance` is not 0. A
  // restore, which writes every row, passes false for `initialize`.
  absl::StatusOr<std::shared_ptr<Table>> Create(const TableDefinition& definition,
                                                uint64_t instance, Timing& timing,
                                                bool initialize = true);
  absl::Status Drop(const std::string& name, uint64_t instance, bool only_if_unchanged,
                    Timing& timing);

  absl::StatusOr<std::vector<kernels::Verdict>> Check(std::span<const kernels::ArrayCheck> checks,
                                                      Timing& timing);

  // executor.h says what these do. NOT_FOUND if a table has been dropped since it was found.
  absl::Status Lookup(LookupJob& job, Timing& timing);
  absl::Status Update(UpdateJob& job, Timing& timing);
  absl::Status Stage(UpdateJob& job, std::vector<double>* squared_norms, Timing& timing);
  absl::Status Read(RowsJob& job, Timing& timing);
  absl::Status Write(RowsJob& job, Timing& timing);

  // Runs `use` as the holder of the device, with these tables allocated, and waits for its work.
  absl::Status Hold(std::span<const std::shared_ptr<Table>> tables, Timing& timing,
                    absl::FunctionRef<absl::Status(wire::Work&)> use);

  // As of the last Housekeep, or of the last change to the list of tables.
  kernels::MemoryUsage usage() const;
  // Frees the memory that has lain idle for this long. May wait for the device.
  void Housekeep(std::chrono::seconds idle);

 private:
  // Does what a job has left that no reply need wait for: sorting, and trimming caches.
  void FollowUp(const Job& job, bool sort);
  void MeasureUsage();

  const ShardId id_;
  const Limits limits_;
  const std::unique_ptr<kernels::Backend> backend_;
  const std::function<void(const absl::Status&)> on_failure_;
  wire::Pools pools_;
  PlanPool plans_;

  std::mutex device_;
  std::atomic<int> users_ = 0;  // That hold the device, or wait to.
  std::atomic<Clock::time_point> last_used_;

  // Never held while the device works.
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Table>> tables_ ABSL_GUARDED_BY(mutex_);
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
  Standing standing_ ABSL_GUARDED_BY(mutex_);
  kernels::MemoryUsage usage_ ABSL_GUARDED_BY(mutex_);

  wire::TaskQueue follower_{1};  // Last, so that it stops first.
};

}  // namespace embedshard::server
