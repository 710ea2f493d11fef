#include "server/checkpoint/checkpointer.h"

#include <ctime>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log/log.h"
#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "server/request/writer_codec.h"
#include "wire/stored/manifest.h"

namespace embedshard::server {
namespace {

constexpr std::chrono::seconds kLease(15);
// How long Resume waits for old checkpoints to go.
constexpr std::chrono::seconds kTidying(5);
constexpr std::chrono::milliseconds kRecheck(1);
// A token that may only look up can pause updates, but not for longer than this.
constexpr std::chrono::seconds kLongestExportPause(60);

Positions Decode(const google::protobuf::RepeatedPtrField<v1::Position>& messages) {
  Positions positions;
  for (const v1::Position& position : messages) {
    positions[{position.writer(), position.first_rank()}] = position.number();
  }
  return positions;
}

// For a PauseResponse or an AuditResponse.
void EncodePositions(const WriterRegistry::Cut& cut, auto& reply) {
  reply.set_behind(cut.behind);
  for (const auto& [group, number] : cut.positions) {
    v1::Position& position = *reply.add_positions();
    position.set_writer(group.first);
    position.set_first_rank(group.second);
    position.set_number(number);
  }
}

}  // namespace

Checkpointer::Checkpointer(Namespace space, Shared& shared)
    : space_(std::move(space)),
      enabled_(!shared.directory.empty()),
      state_(shared.state),
      shard_(state_.shard()),
      leases_(shared.leases),
      store_(FolderOfNamespace(shared.directory,
                               space_ == kEveryNamespace ? kDefaultNamespace : space_),
             shared.files),
      folder_(shared.folder),
      checks_(store_, shard_) {
  store_.set_fence([&shared] { return shared.fence(); });
  if (enabled_ && shard_.id().index == 0 && space_ != kEveryNamespace)
    janitor_.emplace(store_, shard_);
}

absl::Status Checkpointer::Survey() {
  if (!enabled_ || space_ == kEveryNamespace) return absl::OkStatus();
  if (!space_.empty()) ES_RETURN_IF_ERROR(store_.files().MakeFolder(store_.root()));
  ES_ASSIGN_OR_RETURN(const std::vector<Store::Entry> entries, store_.List());
  const Store::Entry* const latest = LatestUsable(entries);
  last_save_.set_time(latest != nullptr ? (*latest->summary)->info.time() : 0);
  if (janitor_) janitor_->Note(entries);
  return absl::OkStatus();
}

void Checkpointer::StepDown() {
  const MutexLock lock(mutex_);
  if (lease_) EndLease();
  base_ = 0;
  last_save_.set_result(absl::OkStatus());
}

absl::Status Checkpointer::CheckAtRest(uint64_t lease) {
  const MutexLock lock(mutex_);
  if (lease_ && lease_->id == lease && lease_->for_resize && lease_->still) {
    const WriterRegistry::Cut cut = state_.writers().CutAt(lease_->wanted, space_);
    lease_->renewed = Clock::now();
    if (cut.done && cut.behind.empty() && cut.undecided.empty()) return absl::OkStatus();
  }
  return absl::AbortedError("the shard has not stayed paused");
}

void Checkpointer::EndResizeLease() {
  const MutexLock lock(mutex_);
  if (!lease_ || !lease_->for_resize) return;
  returned_ = lease_->id;
  EndLease();
}

absl::Status Checkpointer::CheckEnabled() const {
  if (enabled_) return shard_.health();
  return absl::FailedPreconditionError("the shard was started without --checkpoint_dir");
}

absl::Status Checkpointer::Renew(uint64_t lease, bool for_export) {
  ES_RETURN_IF_ERROR(for_export ? shard_.health() : CheckEnabled());
  if (!lease_ || lease_->id != lease) return absl::AbortedError("the lease has ended");
  if (!lease_->still) return absl::FailedPreconditionError("the shard has not paused yet");
  if (lease_->for_export != for_export || space_ == kEveryNamespace)
    return absl::FailedPreconditionError("the lease is for other work");
  lease_->renewed = Clock::now();
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::PauseRequest& request, v1::PauseResponse& reply) {
  ES_RETURN_IF_ERROR(request.for_resize() || request.for_export() ? shard_.health()
                                                                  : CheckEnabled());
  const MutexLock lock(mutex_);
  // A repeat that the network has held up would stop updates until the lease ran out.
  if (request.lease() == returned_) return absl::AbortedError("the lease has ended");
  if (lease_ ? lease_->id != request.lease() : !leases_.Take(space_)) {
    return absl::UnavailableError("another client is saving or restoring");
  }
  if (!lease_) {
    const bool tidy = !janitor_ || (janitor_->Hold() && last_save_.result().ok());
    lease_.emplace(request.lease()).tidy = tidy;
    lease_->for_resize = request.for_resize();
    lease_->for_export = request.for_export();
    leased_since_ = Clock::now();
  }
  lease_->renewed = Clock::now();
  // Once work has begun on the rows, a late repeat must change nothing.
  if (lease_->saving || lease_->verifying || lease_->exporter) {
    reply.set_done(true);
    return absl::OkStatus();
  }
  Pause pause{Decode(request.catch_up())};
  if (!pause.catch_up.empty()) lease_->wanted = pause.catch_up;
  gates_.Close();
  ES_RETURN_IF_ERROR(state_.Submit(change::SetPause{std::move(pause), space_}).status());

  WriterRegistry::Cut cut;
  for (const auto deadline = Clock::now() + LongTask::kPatience;;
       std::this_thread::sleep_for(kRecheck)) {
    const bool empty = gates_.Close();
    cut = state_.writers().CutAt(lease_->wanted, space_);
    cut.done &= empty;
    if (cut.done || Clock::now() >= deadline) break;
  }
  lease_->still = cut.done;
  reply.set_done(lease_->still);
  reply.set_base(base_);
  if (request.for_resize()) {
    cut.undecided.merge(cut.positions);
    cut.positions = std::move(cut.undecided);
  }
  EncodePositions(cut, reply);
  for (const auto& [name, table] : cut.tables) {
    for (const auto& [job, history] : table.histories) {
      reply.set_history_digest(reply.history_digest() + history.digest);
    }
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::ResumeRequest& request, v1::ResumeResponse& reply) {
  {
    const MutexLock lock(mutex_);
    returned_ = request.lease();  // Even if this has overtaken the call that would take it.
    if (!lease_ || lease_->id != request.lease()) return absl::OkStatus();
    if (request.committed() && lease_->saving && lease_->saving->succeeded()) {
      base_ = lease_->snapshot->BecomeBase().ok() ? lease_->save_id : 0;
      last_save_.set_result(absl::OkStatus());
      if (!lease_->saved.tables().empty()) last_save_.set_time(std::time(nullptr));
    }
    EndLease();
  }
  if (!janitor_) return absl::OkStatus();
  janitor_->Await(Clock::now() + kTidying);
  for (const v1::CheckpointInfo& info : janitor_->survey().damaged) *reply.add_damaged() = info;
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::ListCheckpointsRequest& request,
                                  v1::ListCheckpointsResponse& reply) {
  ES_RETURN_IF_ERROR(CheckEnabled());
  if (request.only_base()) {
    if (const auto base = store_.Find(base_); base.ok()) *reply.add_checkpoints() = base->Info();
    return absl::OkStatus();
  }
  ES_ASSIGN_OR_RETURN(const std::vector<Store::Entry> entries, store_.List());
  if (janitor_) janitor_->Note(entries);
  for (const Store::Entry& entry : entries) {
    if (CheckCheckpointName(entry.name).ok()) *reply.add_checkpoints() = entry.Info();
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::DeleteCheckpointRequest& request,
                                  v1::DeleteCheckpointResponse& /*reply*/) {
  const MutexLock lock(mutex_);
  ES_RETURN_IF_ERROR(Renew(request.lease()));
  absl::Status found = store_.Read(request.name()).status();
  if (absl::IsNotFound(found) || absl::IsInvalidArgument(found)) return found;
  ES_RETURN_IF_ERROR(store_.Remove(request.name()));
  ES_ASSIGN_OR_RETURN(const std::vector<Store::Entry> entries, store_.List());
  return store_.Sweep(entries);
}

absl::Status Checkpointer::Handle(const v1::CheckFilesRequest& request,
                                  v1::CheckFilesResponse& reply) {
  ES_RETURN_IF_ERROR(CheckEnabled());
  ES_RETURN_IF_ERROR(checks_.Handle(request, reply));
  for (const v1::CheckpointInfo& info : reply.damaged()) {  // As in Verify.
    uint64_t damaged = info.id();
    base_.compare_exchange_strong(damaged, 0);
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::AuditRequest& request, v1::AuditResponse& reply) {
  const WriterRegistry::Cut cut = state_.writers().CutAt(Decode(request.reached()), space_);
  EncodePositions(cut, reply);
  for (const auto& [name, record] : cut.tables) {
    v1::AuditResponse::Table& table = *reply.add_tables();
    table.set_name(name);
    table.set_accepted_step(record.accepted_step);
    for (const auto& [job, history] : record.histories) {
      (*table.mutable_histories())[job] = Encode(history);
    }
  }
  reply.set_has_directory(enabled_);
  if (!enabled_) return absl::OkStatus();

  const absl::StatusOr<uint64_t> directory = folder_.ReadDirectoryName();
  reply.set_directory(directory.value_or(0));
  if (const absl::Status last = last_save_.result(); !last.ok()) {
    reply.set_save_failure(absl::StrCat("its latest save has failed: ", last.message()));
  }
  if (!directory.ok()) {
    reply.set_save_failure(absl::StrCat("its checkpoint directory has been lost or emptied: ",
                                        directory.status().message()));
  }
  if (!janitor_) return absl::OkStatus();
  const Janitor::Survey survey = janitor_->survey();
  reply.mutable_damaged()->Add(survey.damaged.begin(), survey.damaged.end());
  reply.set_usable_checkpoints(survey.usable);
  return absl::OkStatus();
}

void Checkpointer::EndPause() {
  paused_before_ = paused_before_.load() + (Clock::now() - leased_since_.load());
  gates_.changes.Open();
  state_.Submit(change::SetPause{std::nullopt, space_}).IgnoreError();
}

void Checkpointer::GoOnBesideSnapshot() {
  saving_ = true;
  ++leases_.live_snapshots();
  EndPause();
}

void Checkpointer::EndLease() {
  lease_->stop.request_stop();
  lease_.reset();
  if (janitor_) janitor_->Release();
  gates_.drops.Open();
  if (!saving_) EndPause();
  leased_since_ = Clock::time_point();
  if (saving_.exchange(false)) --leases_.live_snapshots();
  leases_.Release(space_);
}

void Checkpointer::Expire(Clock::time_point now) {
  checks_.Expire(now - kLease);
  if (!mutex_.try_lock()) return;
  const MutexLock lock(mutex_, std::adopt_lock);
  if (!lease_) return;
  const bool overdue =
      lease_->for_export && !lease_->exporter && now - leased_since_.load() > kLongestExportPause;
  if (!overdue && now - lease_->renewed < kLease) return;
  Log(Level::kWarning,
      "the client that was saving, restoring, exporting or resizing has gone; resuming");
  // Only shard 0 knows whether a save has been committed.
  if (janitor_ && lease_->saving && !lease_->committed) {
    NoteSave(absl::CancelledError("its client went away")).IgnoreError();
  }
  EndLease();
}

void Checkpointer::Stop() {
  checks_.Expire(Clock::time_point::max());
  if (janitor_) janitor_->Stop();
  const MutexLock lock(mutex_);
  if (lease_) EndLease();
}

std::chrono::milliseconds Checkpointer::present_pause() const {
  const Clock::time_point since = leased_since_;
  if (since == Clock::time_point()) return {};
  return std::chrono::ceil<std::chrono::milliseconds>(Clock::now() - since);
}

double Checkpointer::paused_seconds() const { return Seconds(paused_before_.load()); }

int64_t Checkpointer::damaged_checkpoints() const {
  return janitor_ ? std::ssize(janitor_->survey().damaged) : 0;
}

}  // namespace embedshard::server
