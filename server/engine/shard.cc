#include "server/engine/shard.h"

#include <algorithm>
#include <future>
#include <iterator>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "server/engine/executor.h"
#include "server/storage/eviction.h"
#include "server/storage/fatal.h"
#include "table/checks.h"

namespace embedshard::server {
namespace {

// Fewer ids than this are sorted in about the time that it takes to hand them to another thread.
constexpr int64_t kIdsWorthSortingEarly = 8192;

std::shared_ptr<Batch> IfWorthSorting(std::shared_ptr<Batch> batch) {
  if (batch == nullptr) return nullptr;
  int64_t ids = 0;
  for (const Batch::Member& member : batch->members()) ids += member.id_count;
  return ids >= kIdsWorthSortingEarly ? std::move(batch) : nullptr;
}

}  // namespace

Shard::Shard(ShardId id, std::unique_ptr<kernels::Backend> backend, const Limits& limits,
             std::function<void(const absl::Status&)> on_failure)
    : started_as_(id),
      shard_count_(id.count),
      limits_(limits),
      backend_(std::move(backend)),
      on_failure_(std::move(on_failure)),
      pools_(*backend_),
      standings_{{kEveryNamespace, {.epoch = NewRandomName()}}},
      runs_{NewRandomName()} {
  membership_.set_version(1);
  membership_.set_shard_count(id.count);
  MeasureUsage();
}

Shard::~Shard() {
  const MutexLock lock(device_);
  if (!running_.empty()) backend_->Wait().IgnoreError();
}

absl::Status Shard::health() const {
  const MutexLock lock(mutex_);
  return health_;
}

absl::Status Shard::Watch(const absl::Status& status) {
  if (!absl::IsInternal(status)) return status;
  MutexLock lock(mutex_);
  if (!health_.ok()) return health_;
  const absl::Status failure = health_ =
      absl::InternalError(absl::StrCat("the device has failed: ", status.message()));
  lock.unlock();
  on_failure_(failure);
  return failure;
}

v1::Membership Shard::membership() const {
  const MutexLock lock(mutex_);
  return membership_;
}

void Shard::SetMembership(const v1::Membership& membership) {
  const MutexLock lock(mutex_);
  membership_ = membership;
  shard_count_ = membership.shard_count();
  layout_version_ = membership.version();
}

uint64_t Shard::fleet() const {
  const MutexLock lock(mutex_);
  return fleet_;
}

void Shard::SetFleet(uint64_t fleet) {
  const MutexLock lock(mutex_);
  fleet_ = fleet;
}

std::vector<uint64_t> Shard::runs() const {
  const MutexLock lock(mutex_);
  return runs_;
}

void Shard::SetRuns(std::span<const uint64_t> runs) {
  const MutexLock lock(mutex_);
  runs_.assign(runs.begin(), runs.end());
}

wire::Lineage Shard::lineage() const {
  const MutexLock lock(mutex_);
  return wire::Lineage::Of(runs_);
}

absl::Status Shard::CheckNotRolledBack(wire::Lineage seen) const {
  const MutexLock lock(mutex_);
  return seen.CheckAmong(runs_);
}

Standing Shard::standing(const Namespace& space) const {
  const MutexLock lock(mutex_);
  return StandingOf(space, standings_);
}

Standings Shard::standings() const {
  const MutexLock lock(mutex_);
  return standings_;
}

void Shard::SetStandings(Standings standings) {
  const MutexLock lock(mutex_);
  standings_ = std::move(standings);
}

uint64_t Shard::epoch(const Namespace& space) const { return standing(space).epoch; }

void Shard::ChangeStanding(absl::FunctionRef<void(Standing&)> change, const Namespace& space) {
  const MutexLock lock(mutex_);
  change(standings_.try_emplace(space, standings_.at(kEveryNamespace)).first->second);
}

absl::Status Shard::CheckCurrent(uint64_t epoch, const Namespace& space) const {
  const MutexLock lock(mutex_);
  ES_RETURN_IF_ERROR(health_);
  const Standing standing = StandingOf(space, standings_);
  if (standing.loading) return absl::UnavailableError("the shard is loading a checkpoint");
  if (!standing.needs_restore.empty()) return absl::DataLossError(standing.needs_restore);
  if (epoch == 0 || epoch == standing.epoch) return absl::OkStatus();
  if (standing.epoch - epoch < static_cast<uint64_t>(layout_version_)) return FleetResized();
  if (standing.restored) {
    return absl::FailedPreconditionError(
        "the fleet has been restored since this client connected; connect again, or refresh");
  }
  return absl::DataLossError(
      "the shard has been restarted and has lost its rows; restore a checkpoint, or drop the "
      "tables and start again");
}

absl::StatusOr<SharedTable> Shard::FindHeld(const std::string& name, uint64_t instance,
                                            const Namespace& space, bool next) const {
  const MutexLock lock(mutex_);
  const TableMap& tables = next ? next_tables_ : tables_;
  const auto found = tables.find({space, name});
  if (found == tables.end()) return InTable(name, absl::NotFoundError("no such table"));
  if (instance != 0 && instance != found->second->first()->instance()) {
    return InTable(name, absl::NotFoundError("it was dropped, and another table now has its name; "
                                             "open it again to use the new one"));
  }
  return found->second;
}

std::vector<SharedTable> Shard::HeldTables(bool next) const {
  std::vector<SharedTable> tables;
  const MutexLock lock(mutex_);
  for (const auto& [key, table] : next ? next_tables_ : tables_) tables.push_back(table);
  return tables;
}

std::vector<SharedTable> Shard::TablesIn(const Namespace& scope) const {
  std::vector<SharedTable> tables = HeldTables();
  std::erase_if(tables,
                [&](const SharedTable& table) { return !Covers(scope, table->first()->space()); });
  return tables;
}

absl::StatusOr<std::shared_ptr<TablePartition>> Shard::Find(const std::string& name,
                                                            uint64_t instance,
                                                            const Namespace& space) const {
  ES_ASSIGN_OR_RETURN(const SharedTable table, FindHeld(name, instance, space));
  return table->first();
}

bool Shard::Has(const TablePartition& table) const {
  return FindHeld(table.name(), table.instance(), table.space()).ok();
}

bool Shard::Keeps(const TablePartition& partition) const {
  const auto table = FindHeld(partition.name(), 0, partition.space(), partition.arriving());
  return table.ok() && (*table)->Has(partition);
}

std::vector<std::shared_ptr<TablePartition>> Shard::Tables() const {
  std::vector<std::shared_ptr<TablePartition>> all;
  for (const SharedTable& table : HeldTables()) {
    all.insert(all.end(), table->partitions.begin(), table->partitions.end());
  }
  return all;
}

absl::Status Shard::Hold(std::span<const std::shared_ptr<TablePartition>> tables, Timing& timing,
                         absl::FunctionRef<absl::Status(wire::Work&)> use) {
  ++users_;
  const absl::Cleanup leave = [&] {
    last_used_ = Clock::now();
    --users_;
  };
  std::optional<Stopwatch> waiting(timing.queue);
  const MutexLock lock(device_);
  waiting.reset();
  ES_RETURN_IF_ERROR(health());
  if (!running_.empty()) {
    ES_RETURN_IF_ERROR(Watch(Fatal(backend_->Wait())));
    running_.clear();
  }
  for (const std::shared_ptr<TablePartition>& table : tables) {
    if (!table->allocated()) return InTable(table->name(), absl::NotFoundError("it was dropped"));
  }
  const Stopwatch working(timing.kernel);
  wire::Work work(pools_);
  absl::Status status = use(work);
  if (work.left_running()) return status;
  // Whatever happened, the op's memory must be out of use before the caller frees it.
  ES_RETURN_IF_ERROR(Watch(Fatal(backend_->Wait())));
  for (const std::shared_ptr<TablePartition>& table : tables) table->Publish();
  return Watch(status);
}

absl::Status Shard::Allocate(TablePartition& table, bool initialize) {
  absl::Status status = table.Allocate(*backend_, initialize);
  ES_RETURN_IF_ERROR(Fatal(backend_->Wait()));
  if (absl::IsResourceExhausted(status)) {
    table.Free();
    pools_.Trim(std::chrono::seconds(0));
    plans_.Clear();
    status = table.Allocate(*backend_, initialize);
    ES_RETURN_IF_ERROR(Fatal(backend_->Wait()));
  }
  if (!status.ok()) table.Free();
  table.Publish();
  return InTable(table.name(), status);
}

absl::StatusOr<SharedTable> Shard::Create(const TableDefinition& definition, uint64_t instance,
                                          Timing& timing, bool initialize, const Namespace& space,
                                          int64_t step, std::optional<TableLayout> layout) {
  SharedTable table;
  ES_RETURN_IF_ERROR(Hold({}, timing, [&](wire::Work& /*work*/) {
    table = FindHeld(definition.name, 0, space).value_or(nullptr);
    if (table) return CheckSameDefinition(table->first()->definition(), definition);
    if (std::ssize(HeldTables()) >= limits_.tables) {
      return InTable(definition.name,
                     absl::ResourceExhaustedError(absl::StrFormat(
                         "the shard has %d tables already (--max_tables)", limits_.tables)));
    }
    table = HeldTable::Make(space, definition, instance,
                            layout ? *std::move(layout) : TableLayout::Of(definition, shard_count_),
                            id(), !backend_->is_host());
    for (const std::shared_ptr<TablePartition>& partition : table->partitions) {
      ES_RETURN_IF_ERROR(Allocate(*partition, initialize));
      partition->counters().step = step;
    }
    const MutexLock lock(mutex_);
    tables_[{space, definition.name}] = table;
    return absl::OkStatus();
  }));
  MeasureUsage();
  return table;
}

absl::Status Shard::Drop(const std::string& name, uint64_t instance, bool only_if_unchanged,
                         Timing& timing, const Namespace& space) {
  ES_RETURN_IF_ERROR(Hold({}, timing, [&](wire::Work& /*work*/) -> absl::Status {
    ES_ASSIGN_OR_RETURN(const SharedTable table, FindHeld(name, instance, space));
    if (only_if_unchanged && table->changed()) {
      return InTable(name, absl::FailedPreconditionError("it has been updated or written"));
    }
    // Ops that still refer to the table do not keep its memory.
    for (const std::shared_ptr<TablePartition>& partition : table->partitions) partition->Free();
    const MutexLock lock(mutex_);
    tables_.erase({space, name});
    ++drops_;
    return absl::OkStatus();
  }));
  MeasureUsage();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<kernels::Verdict>> Shard::Check(
    std::span<const kernels::ArrayCheck> checks, Timing& timing) {
  std::vector<kernels::Verdict> verdicts;
  Timing own;
  ES_RETURN_IF_ERROR(Hold({}, own, [&](wire::Work& /*work*/) -> absl::Status {
    ES_ASSIGN_OR_RETURN(verdicts, backend_->Check(checks));
    return absl::OkStatus();
  }));
  timing.queue += own.queue;
  timing.check += own.kernel;
  return verdicts;
}

absl::Status Shard::SortAhead(Batch& batch, wire::Work& work) {
  const auto allocated = [](const Batch::Member& member) { return member.table->allocated(); };
  if (!std::ranges::all_of(batch.members(), allocated)) return absl::OkStatus();
  absl::Status status = batch.Number(/*all=*/false, work);
  if (status.ok()) status = batch.Sort(plans_, *backend_).status();
  // Any other failure only leaves the work to the update.
  return absl::IsInternal(status) ? status : absl::OkStatus();
}

void Shard::FollowUp(const Op& op, const std::shared_ptr<Batch>& unsorted) {
  std::vector<std::shared_ptr<TablePartition>> cached;
  std::ranges::copy_if(op.tables, std::back_inserter(cached), &TablePartition::cached);
  if (unsorted == nullptr && cached.empty()) return;
  follower_.Post([this, cached, weak = std::weak_ptr(unsorted)] {
    const std::shared_ptr<Batch> batch = weak.lock();
    Timing ignored;
    Hold({}, ignored, [&](wire::Work& work) {
      if (batch != nullptr) ES_RETURN_IF_ERROR(SortAhead(*batch, work));
      return TrimCaches(cached, work);
    }).IgnoreError();
  });
}

void Shard::AwaitFollowUps() {
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> reached = done->get_future();
  follower_.Post([done] { done->set_value(); });
  reached.wait();
}

void Shard::LeaveRunning(std::vector<std::shared_ptr<const void>> in_use, wire::Work& work) {
  running_ = std::move(in_use);
  std::ranges::move(work.LeaveRunning(), std::back_inserter(running_));
}

void Shard::CollectCounts() {
  if (!idle() || !uncounted_.exchange(false)) return;
  Timing ignored;
  Hold({}, ignored, [&](wire::Work& /*work*/) { return tally_.Collect(); }).IgnoreError();
}

absl::Status Shard::Lookup(LookupOp& op, Timing& timing) {
  std::shared_ptr<Batch> unsorted;
  const bool at_once = op.sort_at_once || op.stream;
  ES_RETURN_IF_ERROR(Hold(op.tables, timing, [&](wire::Work& work) {
    if (op.stream) ES_RETURN_IF_ERROR(backend_->Follow(*op.stream));
    ES_RETURN_IF_ERROR(RunLookup(op, work));
    if (op.stream) ES_RETURN_IF_ERROR(backend_->Lead(*op.stream));
    if (op.will_update && !op.batch->members().empty()) unsorted = forecasts_.NoteLookup(op);
    if (unsorted != nullptr && at_once) ES_RETURN_IF_ERROR(SortAhead(*unsorted, work));
    if (op.stream && !op.batch->any_mapped()) LeaveRunning({op.batch, unsorted}, work);
    return absl::OkStatus();
  }));
  FollowUp(op, at_once ? nullptr : IfWorthSorting(unsorted));
  return absl::OkStatus();
}

void Shard::SetRowsAside(const Namespace& space, std::shared_ptr<RowsAside> aside) {
  const MutexLock lock(mutex_);
  asides_[space].swap(aside);
}

void Shard::AwaitRoomAside(const Op& op, Timing& timing) const {
  if (op.tables.empty()) return;
  MutexLock lock(mutex_);
  const auto found = asides_.find(op.tables[0]->space());
  const std::shared_ptr<RowsAside> aside = found != asides_.end() ? found->second : nullptr;
  lock.unlock();
  if (aside == nullptr) return;
  const Stopwatch waiting(timing.queue);
  aside->AwaitCrate();
}

absl::Status Shard::Update(UpdateOp& op, Timing& timing) {
  AwaitRoomAside(op, timing);
  std::shared_ptr<Batch> next;
  ES_RETURN_IF_ERROR(Hold(op.tables, timing, [&](wire::Work& work) {
    forecasts_.Match(op);
    const bool early = op.batch != nullptr && op.batch->sorted();
    ES_RETURN_IF_ERROR(RunUpdate(op, plans_, tally_, work));
    if (op.eviction_put_off) ++evictions_put_off_;
    if (!op.features.empty()) ++(early ? sorted_early_ : sorted_late_);
    next = IfWorthSorting(forecasts_.NoteUpdate(op));
    if (!op.stream) return absl::OkStatus();
    ES_RETURN_IF_ERROR(Fatal(backend_->Lead(*op.stream)));
    LeaveRunning({op.batch, std::make_shared<std::vector<kernels::Loan>>(op.memory)}, work);
    uncounted_ = true;
    return absl::OkStatus();
  }));
  if (next != nullptr) FollowUp({}, next);
  return absl::OkStatus();
}

absl::Status Shard::Stage(UpdateOp& op, std::vector<double>* squared_norms, Timing& timing) {
  return Hold(op.tables, timing, [&](wire::Work& work) {
    forecasts_.Match(op);
    return RunStage(op, squared_norms, plans_, work);
  });
}

absl::Status Shard::Read(RowsOp& op, Timing& timing) {
  return Hold(op.tables, timing, [&](wire::Work& work) { return RunRead(op, work); });
}

absl::Status Shard::Write(std::span<RowsOp> ops, Timing& timing) {
  std::vector<std::shared_ptr<TablePartition>> tables;
  for (const RowsOp& op : ops) {
    AwaitRoomAside(op, timing);
    tables.push_back(op.tables[0]);
  }
  return Hold(tables, timing, [&](wire::Work& work) {
    for (size_t i = 1; i < ops.size(); ++i) ES_RETURN_IF_ERROR(CheckRoomToWrite(ops[i], work));
    for (RowsOp& op : ops) {
      ES_RETURN_IF_ERROR(RunWrite(op, work));
      if (op.eviction_put_off) ++evictions_put_off_;
    }
    return absl::OkStatus();
  });
}

kernels::MemoryUsage Shard::usage() const {
  const MutexLock lock(mutex_);
  return usage_;
}

void Shard::MeasureUsage() {
  const absl::StatusOr<kernels::MemoryUsage> usage = backend_->Usage();
  if (!Watch(usage.status()).ok()) return;
  const MutexLock lock(mutex_);
  usage_ = *usage;
}

void Shard::Housekeep(std::chrono::seconds idle) {
  CollectCounts();
  forecasts_.Sweep(Clock::now());
  pools_.Trim(idle);
  if (Clock::now() - last_used_.load() >= idle) {
    const MutexLock lock(device_);
    if (!running_.empty() && Watch(Fatal(backend_->Wait())).ok()) running_.clear();
    plans_.Clear();
  }
  MeasureUsage();
}

}  // namespace embedshard::server
