#include "server/shard.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/status_macros.h"
#include "proto/instance.h"
#include "proto/table_checks.h"
#include "server/eviction.h"
#include "server/executor.h"
#include "server/fatal.h"

namespace embedshard::server {
namespace {

// Fewer ids than this are sorted in about the time that it takes to hand them to another thread.
constexpr int64_t kIdsWorthSortingEarly = 8192;

}  // namespace

Shard::Shard(ShardId id, std::unique_ptr<kernels::Backend> backend, const Limits& limits,
             std::function<void(const absl::Status&)> on_failure)
    : id_(id),
      limits_(limits),
      backend_(std::move(backend)),
      on_failure_(std::move(on_failure)),
      pools_(*backend_),
      standing_{.epoch = NewInstance(), .runs = {NewInstance()}} {
  MeasureUsage();
}

absl::Status Shard::health() const {
  const std::lock_guard lock(mutex_);
  return health_;
}

absl::Status Shard::Watch(const absl::Status& status) {
  if (!absl::IsInternal(status)) return status;
  std::unique_lock lock(mutex_);
  if (!health_.ok()) return health_;
  const absl::Status failure = health_ =
      absl::InternalError(absl::StrCat("the device has failed: ", status.message()));
  lock.unlock();
  on_failure_(failure);
  return failure;
}

Standing Shard::standing() const {
  const std::lock_guard lock(mutex_);
  return standing_;
}

void Shard::ChangeStanding(absl::FunctionRef<void(Standing&)> change) {
  const std::lock_guard lock(mutex_);
  change(standing_);
}

absl::Status Shard::CheckCurrent(uint64_t epoch) const {
  const std::lock_guard lock(mutex_);
  ES_RETURN_IF_ERROR(health_);
  if (standing_.loading) return absl::UnavailableError("the shard is loading a checkpoint");
  if (!standing_.needs_restore.empty()) return absl::DataLossError(standing_.needs_restore);
  if (epoch == 0 || epoch == standing_.epoch) return absl::OkStatus();
  if (standing_.restored) {
    return absl::FailedPreconditionError(
        "the fleet has been restored since this client connected; connect again, or refresh");
  }
  return absl::DataLossError(
      "the shard has been restarted and has lost its rows; restore a checkpoint, or drop the "
      "tables and start again");
}

uint64_t Shard::epoch() const {
  const std::lock_guard lock(mutex_);
  return standing_.epoch;
}

absl::Status Shard::CheckNotRolledBack(wire::Lineage seen) const {
  const std::lock_guard lock(mutex_);
  return seen.CheckAmong(standing_.runs);
}

wire::Lineage Shard::lineage() const {
  const std::lock_guard lock(mutex_);
  return wire::Lineage::Of(standing_.runs);
}

absl::StatusOr<std::shared_ptr<Table>> Shard::Find(const std::string& name,
                                                   uint64_t instance) const {
  const std::lock_guard lock(mutex_);
  const auto found = tables_.find(name);
  if (found == tables_.end()) return InTable(name, absl::NotFoundError("no such table"));
  if (instance != 0 && instance != found->second->instance()) {
    return InTable(name, absl::NotFoundError("it was dropped, and another table now has its name; "
                                             "open it again to use the new one"));
  }
  return found->second;
}

std::vector<std::shared_ptr<Table>> Shard::Tables() const {
  std::vector<std::shared_ptr<Table>> tables;
  const std::lock_guard lock(mutex_);
  for (const auto& [name, table] : tables_) tables.push_back(table);
  return tables;
}

absl::Status Shard::Hold(std::span<const std::shared_ptr<Table>> tables, Timing& timing,
                         absl::FunctionRef<absl::Status(wire::Work&)> use) {
  ++users_;
  const absl::Cleanup leave = [&] {
    last_used_ = Clock::now();
    --users_;
  };
  std::unique_lock lock(device_, std::defer_lock);
  {
    const Stopwatch waiting(timing.queue);
    lock.lock();
  }
  ES_RETURN_IF_ERROR(health());
  for (const std::shared_ptr<Table>& table : tables) {
    if (!table->allocated()) return InTable(table->name(), absl::NotFoundError("it was dropped"));
  }
  const Stopwatch working(timing.kernel);
  wire::Work work(pools_);
  const absl::Status status = use(work);
  // Whatever happened, the job's memory must be out of use before the caller frees it.
  ES_RETURN_IF_ERROR(Watch(Fatal(backend_->Wait())));
  for (const std::shared_ptr<Table>& table : tables) table->Publish();
  return Watch(status);
}

absl::StatusOr<std::shared_ptr<Table>> Shard::Create(const TableDefinition& definition,
                                                     uint64_t instance, Timing& timing,
                                                     bool initialize) {
  std::shared_ptr<Table> table;
  ES_RETURN_IF_ERROR(Hold({}, timing, [&](wire::Work& /*work*/) {
    table = Find(definition.name, 0).value_or(nullptr);
    if (table) return CheckSameDefinition(table->definition(), definition);
    if (std::ssize(Tables()) >= limits_.tables) {
      return InTable(definition.name,
                     absl::ResourceExhaustedError(absl::StrFormat(
                         "the shard has %d tables already (--max_tables)", limits_.tables)));
    }

    table = std::make_shared<Table>(definition, instance, id_, !backend_->is_host());
    absl::Status status = table->Allocate(*backend_, initialize);
    ES_RETURN_IF_ERROR(Fatal(backend_->Wait()));
    if (absl::IsResourceExhausted(status)) {
      table->Free();
      pools_.Trim(std::chrono::seconds(0));
      plans_.Clear();
      status = table->Allocate(*backend_, initialize);
      ES_RETURN_IF_ERROR(Fatal(backend_->Wait()));
    }
    ES_RETURN_IF_ERROR(InTable(definition.name, status));
    table->Publish();
    const std::lock_guard lock(mutex_);
    tables_[definition.name] = table;
    return absl::OkStatus();
  }));
  MeasureUsage();
  return table;
}

absl::Status Shard::Drop(const std::string& name, uint64_t instance, bool only_if_unchanged,
                         Timing& timing) {
  ES_RETURN_IF_ERROR(Hold({}, timing, [&](wire::Work& /*work*/) -> absl::Status {
    ES_ASSIGN_OR_RETURN(const std::shared_ptr<Table> table, Find(name, instance));
    if (only_if_unchanged && table->counters().changed) {
      return InTable(name, absl::FailedPreconditionError("it has been updated or written"));
    }
    // Jobs that still refer to the table do not keep its memory.
    table->Free();
    const std::lock_guard lock(mutex_);
    tables_.erase(name);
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

void Shard::FollowUp(const Job& job, bool sort) {
  std::vector<std::shared_ptr<Table>> cached;
  std::ranges::copy_if(job.tables, std::back_inserter(cached), &Table::cached);
  if (!sort && cached.empty()) return;
  // A failure here only leaves the work to the next job, unless the device has failed.
  follower_.Post([this, cached, weak = sort ? std::weak_ptr(job.batch) : std::weak_ptr<Batch>()] {
    const std::shared_ptr<Batch> batch = weak.lock();
    Timing ignored;
    Hold({}, ignored, [&](wire::Work& work) {
      const auto allocated = [](const Batch::Member& member) { return member.table->allocated(); };
      if (batch != nullptr && std::ranges::all_of(batch->members(), allocated)) {
        ES_RETURN_IF_ERROR(batch->Sort(plans_, *backend_).status());
      }
      return TrimCaches(cached, work);
    }).IgnoreError();
  });
}

absl::Status Shard::Lookup(LookupJob& job, Timing& timing) {
  ES_RETURN_IF_ERROR(
      Hold(job.tables, timing, [&](wire::Work& work) { return RunLookup(job, work); }));
  FollowUp(job, job.will_update && job.id_count() >= kIdsWorthSortingEarly);
  return absl::OkStatus();
}

absl::Status Shard::Update(UpdateJob& job, Timing& timing) {
  return Hold(job.tables, timing, [&](wire::Work& work) { return RunUpdate(job, plans_, work); });
}

absl::Status Shard::Stage(UpdateJob& job, std::vector<double>* squared_norms, Timing& timing) {
  return Hold(job.tables, timing,
              [&](wire::Work& work) { return RunStage(job, squared_norms, plans_, work); });
}

absl::Status Shard::Read(RowsJob& job, Timing& timing) {
  return Hold(job.tables, timing, [&](wire::Work& work) { return RunRead(job, work); });
}

absl::Status Shard::Write(RowsJob& job, Timing& timing) {
  return Hold(job.tables, timing, [&](wire::Work& work) { return RunWrite(job, work); });
}

kernels::MemoryUsage Shard::usage() const {
  const std::lock_guard lock(mutex_);
  return usage_;
}

void Shard::MeasureUsage() {
  const absl::StatusOr<kernels::MemoryUsage> usage = backend_->Usage();
  if (!Watch(usage.status()).ok()) return;
  const std::lock_guard lock(mutex_);
  usage_ = *usage;
}

void Shard::Housekeep(std::chrono::seconds idle) {
  pools_.Trim(idle);
  if (Clock::now() - last_used_.load() >= idle) {
    const std::lock_guard lock(device_);
    plans_.Clear();
  }
  MeasureUsage();
}

}  // namespace embedshard::server
