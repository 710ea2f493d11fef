#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/task_queue.h"
#include "embedshard/v1/shard.pb.h"
#include "kernels/backend.h"
#include "server/engine/batch.h"
#include "server/engine/forecasts.h"
#include "server/engine/held_table.h"
#include "server/engine/limits.h"
#include "server/engine/op.h"
#include "server/engine/standing.h"
#include "server/engine/tally.h"
#include "server/storage/rows_aside.h"
#include "server/storage/table_partition.h"
#include "wire/lineage.h"
#include "wire/work.h"

namespace embedshard::server {

inline absl::Status FleetResized() {
  return absl::AbortedError(
      "the fleet has been resized, or a table altered, since this client connected; a client that "
      "is later than 0.1.0 follows by itself, so upgrade it");
}

// One shard's tables and its device. Any thread may call it. The calls that take a Timing wait
// their turn to hold the device, and add to the Timing; the others never wait for it.
//
// A failure other than INTERNAL changes nothing. After INTERNAL, every op is refused with it.
class Shard {
 public:
  // `on_failure` is called once if the device fails.
  Shard(ShardId id, std::unique_ptr<kernels::Backend> backend, const Limits& limits,
        std::function<void(const absl::Status&)> on_failure);
  ~Shard();

  ShardId id() const { return {started_as_.index, shard_count_}; }
  int32_t started_count() const { return started_as_.count; }
  const Limits& limits() const { return limits_; }
  // For the calls that any thread may make.
  kernels::Backend& backend() const { return *backend_; }
  wire::Pools& pools() { return pools_; }
  bool idle() const { return users_ == 0; }

  // OK until the device fails.
  absl::Status health() const;
  // Passes on the result of a call to the back end, and takes INTERNAL as the device's failure.
  absl::Status Watch(const absl::Status& status);

  v1::Membership membership() const;
  int64_t layout_version() const { return layout_version_; }
  uint64_t fleet() const;              // 0 until it has joined one.
  std::vector<uint64_t> runs() const;  // Never empty. lineage.h says what they are.
  wire::Lineage lineage() const;
  // DATA_LOSS if a client has been served by a later process than these rows come from.
  absl::Status CheckNotRolledBack(wire::Lineage seen) const;

  Standing standing(const Namespace& space = kDefaultNamespace) const;
  Standings standings() const;
  uint64_t epoch(const Namespace& space = kDefaultNamespace) const;
  // OK if a call that expects this epoch, or any if it is 0, may touch the tables.
  absl::Status CheckCurrent(uint64_t epoch, const Namespace& space = kDefaultNamespace) const;

  // An `instance` of 0 matches any. With `next`, it is the table as a resize will leave it.
  absl::StatusOr<SharedTable> FindHeld(const std::string& name, uint64_t instance,
                                       const Namespace& space = kDefaultNamespace,
                                       bool next = false) const;
  std::vector<SharedTable> HeldTables(bool next = false) const;  // Sorted by namespace and name.
  std::vector<SharedTable> TablesIn(const Namespace& scope) const;
  // The first of its partitions.
  absl::StatusOr<std::shared_ptr<TablePartition>> Find(
      const std::string& name, uint64_t instance, const Namespace& space = kDefaultNamespace) const;
  bool Has(const TablePartition& table) const;  // False once its table has been dropped.
  // False also if a resize has taken that partition away, or has given up on it.
  bool Keeps(const TablePartition& partition) const;
  std::vector<std::shared_ptr<TablePartition>> Tables() const;  // All of their partitions.
  // While this stays the same, what Find gave still holds.
  int64_t drops() const { return drops_; }

  absl::StatusOr<std::vector<kernels::Verdict>> Check(std::span<const kernels::ArrayCheck> checks,
                                                      Timing& timing);
  // executor.h says what ops do. NOT_FOUND if a table has been dropped since it was found.
  absl::Status Lookup(LookupOp& op, Timing& timing);
  absl::Status Read(RowsOp& op, Timing& timing);

  // These change what clients see. In a server they are reached through ShardState::Apply alone.

  // Returns the table that has the name if its definition is the same. `instance` is not 0. A
  // restore, which writes every row, passes false for `initialize`. No `layout` means the fixed
  // one.
  absl::StatusOr<SharedTable> Create(const TableDefinition& definition, uint64_t instance,
                                     Timing& timing, bool initialize = true,
                                     const Namespace& space = kDefaultNamespace, int64_t step = 0,
                                     std::optional<TableLayout> layout = std::nullopt);
  absl::Status Drop(const std::string& name, uint64_t instance, bool only_if_unchanged,
                    Timing& timing, const Namespace& space = kDefaultNamespace);
  absl::Status Update(UpdateOp& op, Timing& timing);
  absl::Status Stage(UpdateOp& op, std::vector<double>* squared_norms, Timing& timing);
  absl::Status Write(RowsOp& op, Timing& timing) { return Write({&op, 1}, timing); }
  // Of several partitions. If one has no room, none is changed.
  absl::Status Write(std::span<RowsOp> ops, Timing& timing);
  void ChangeStanding(absl::FunctionRef<void(Standing&)> change,
                      const Namespace& space = kDefaultNamespace);
  void SetStandings(Standings standings);
  void SetFleet(uint64_t fleet);
  void SetRuns(std::span<const uint64_t> runs);  // At least one.
  void SetMembership(const v1::Membership& membership);

  // These are in next_layout.cc. The first allocates the partitions that the shard lacks. One that
  // `joins` the fleet has no tables, and takes these as its own at once.
  absl::Status BeginLayout(std::span<const SharedTable> next, bool joins, Timing& timing);
  // With no update staged: makes sure that only the device can fail the next.
  absl::Status PrepareLayout(Timing& timing);
  // For the tables of `scope`. What it no longer holds is freed after this has returned.
  absl::Status CommitLayout(const v1::Membership& membership, const Namespace& scope,
                            Timing& timing);
  absl::Status DropLayout(Timing& timing);

  // Runs `use` as the holder of the device, with these tables allocated, and waits for its work.
  absl::Status Hold(std::span<const std::shared_ptr<TablePartition>> tables, Timing& timing,
                    absl::FunctionRef<absl::Status(wire::Work&)> use);

  // While it is set, a change in the namespace waits for room there before it takes the device.
  void SetRowsAside(const Namespace& space, std::shared_ptr<RowsAside> aside);

  // Brings the tables' counters up to date with updates that were left running, unless the device
  // is in use. If there have been any, it waits for them.
  void CollectCounts();

  // Returns once the sorting, trimming and freeing that earlier ops have left is done.
  void AwaitFollowUps();
  // How many updates have found their ids sorted, and how many have not.
  int64_t sorted_early() const { return sorted_early_; }
  int64_t sorted_late() const { return sorted_late_; }

  // How many changes have left ids in a keyed table that should have gone, for want of memory.
  int64_t evictions_put_off() const { return evictions_put_off_; }

  // As of the last Housekeep, or of the last change to the list of tables.
  kernels::MemoryUsage usage() const;
  // Frees the memory that has lain idle for this long. May wait for the device.
  void Housekeep(std::chrono::seconds idle);

 private:
  // Does what an op has left that no reply need wait for: sorting, and trimming caches.
  void FollowUp(const Op& op, const std::shared_ptr<Batch>& unsorted);
  absl::Status SortAhead(Batch& batch, wire::Work& work);
  // Lets the holder go before its work is done. The next one waits for that.
  void LeaveRunning(std::vector<std::shared_ptr<const void>> in_use, wire::Work& work);
  // For the holder of the device. A failure leaves it with no memory.
  absl::Status Allocate(TablePartition& table, bool initialize);
  void FreeLater(std::vector<std::shared_ptr<TablePartition>> partitions);
  void MeasureUsage();
  void AwaitRoomAside(const Op& op, Timing& timing) const;
  absl::Status PrepareHeirs(wire::Work& work) const;

  using TableMap = std::map<std::pair<Namespace, std::string>, SharedTable>;

  const ShardId started_as_;
  std::atomic<int32_t> shard_count_;  // These two are the membership's.
  std::atomic<int64_t> layout_version_ = 1;
  const Limits limits_;
  const std::unique_ptr<kernels::Backend> backend_;
  const std::function<void(const absl::Status&)> on_failure_;
  wire::Pools pools_;
  kernels::PlanPool plans_;
  Tally tally_{pools_};
  Forecasts forecasts_;

  Mutex device_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::atomic<int> users_ = 0;  // That hold the device, or wait to.
  std::atomic<Clock::time_point> last_used_;
  // For the holder of the device: what is in use by an op that has been left running.
  std::vector<std::shared_ptr<const void>> running_;
  std::atomic<bool> uncounted_ = false;
  std::atomic<int64_t> drops_ = 0;
  std::atomic<int64_t> sorted_early_ = 0;
  std::atomic<int64_t> sorted_late_ = 0;
  std::atomic<int64_t> evictions_put_off_ = 0;

  // Never held while the device works.
  mutable Mutex mutex_;
  TableMap tables_ ABSL_GUARDED_BY(mutex_);
  TableMap next_tables_ ABSL_GUARDED_BY(mutex_);
  v1::Membership membership_ ABSL_GUARDED_BY(mutex_);
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
  Standings standings_ ABSL_GUARDED_BY(mutex_);
  uint64_t fleet_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<uint64_t> runs_ ABSL_GUARDED_BY(mutex_);
  std::map<Namespace, std::shared_ptr<RowsAside>> asides_ ABSL_GUARDED_BY(mutex_);
  kernels::MemoryUsage usage_ ABSL_GUARDED_BY(mutex_);

  TaskQueue follower_{1};  // Last, so that it stops first.
};

}  // namespace embedshard::server
