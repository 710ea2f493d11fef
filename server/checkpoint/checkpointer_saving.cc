// Checkpointer's part in saves and exports.

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/log/log.h"
#include "base/status_macros.h"
#include "server/checkpoint/checkpointer.h"
#include "server/checkpoint/saver.h"
#include "wire/stored/manifest.h"

namespace embedshard::server {

absl::Status Checkpointer::NoteSave(const absl::Status& status) {
  if (status.ok() || absl::IsInvalidArgument(status) || absl::IsAlreadyExists(status))
    return status;
  Log(Level::kError, "a save has failed", status);
  last_save_.set_result(status);
  return status;
}

absl::Status Checkpointer::WriteFiles(Lease& lease, Pacer& pacer) {
  const absl::Cleanup end = [&] { lease.snapshot->EndReading(); };
  ES_RETURN_IF_ERROR(folder_.Repair());
  if (!space_.empty()) ES_RETURN_IF_ERROR(folder_.MakeFolderOf(space_));
  if (!lease.tidy) {  // What a failed save has left may be what fills the disk.
    ES_ASSIGN_OR_RETURN(const std::vector<Store::Entry> entries,
                        store_.List(Store::Reading::kChanged));
    ES_RETURN_IF_ERROR(store_.Sweep(entries, lease.save_id));
  }
  ES_RETURN_IF_ERROR(store_.BeginSave(lease.save_id));
  ES_ASSIGN_OR_RETURN(
      lease.saved, SaveTables(shard_, *lease.snapshot, store_, FilesFolder(lease.save_id), pacer));
  for (v1::SavedTable& table : *lease.saved.mutable_tables()) table.clear_space();
  return absl::OkStatus();
}

absl::Status Checkpointer::CheckCaughtUp() const {
  const std::string behind = state_.writers().CutAt(lease_->wanted, space_).behind;
  if (behind.empty()) return absl::OkStatus();
  return absl::AbortedError(
      absl::StrCat("it still lacks ", behind, " that other shards have, so nothing was saved"));
}

absl::Status Checkpointer::BeginSave(const v1::SaveRequest& request) {
  ES_RETURN_IF_ERROR(CheckCaughtUp());
  auto snapshot =
      Snapshot::Take(shard_, shard_.TablesIn(space_), request.incremental() && base_ != 0,
                     shard_.limits().snapshot_bytes);
  ES_RETURN_IF_ERROR(NoteSave(snapshot.status()));
  lease_->snapshot = *std::move(snapshot);
  lease_->save_id = request.id();
  // First, as the updates that have waited may need it to make room.
  lease_->saving.emplace(lease_->stop.get_token(),
                         std::bind_front(&Checkpointer::WriteFiles, this, std::ref(*lease_)));
  if (lease_->snapshot->live()) GoOnBesideSnapshot();
  lease_->renewed = Clock::now();
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::SaveRequest& request, v1::SaveResponse& reply) {
  const MutexLock lock(mutex_);
  ES_RETURN_IF_ERROR(Renew(request.lease()));
  if (lease_->verifying) return absl::FailedPreconditionError("the lease is for a restore");
  ES_RETURN_IF_ERROR(shard_.CheckCurrent(0, space_));
  if (!lease_->saving) return BeginSave(request);
  v1::Progress progress;
  ES_RETURN_IF_ERROR(NoteSave(lease_->saving->Await(progress)));
  if (progress.done()) reply = lease_->saved;
  *reply.mutable_progress() = progress;
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::ExportRequest& request, v1::ExportResponse& reply) {
  const MutexLock lock(mutex_);
  ES_RETURN_IF_ERROR(Renew(request.lease(), /*for_export=*/true));
  if (lease_->exporter == nullptr) {
    ES_RETURN_IF_ERROR(shard_.CheckCurrent(0, space_));
    ES_RETURN_IF_ERROR(CheckCaughtUp());
    ES_ASSIGN_OR_RETURN(
        const SharedTable table,
        shard_.FindHeld(request.table().name(), request.table().instance(), space_));
    ES_ASSIGN_OR_RETURN(lease_->exporter, Exporter::Begin(shard_, table, lease_->stop.get_token()));
    if (lease_->exporter->live()) GoOnBesideSnapshot();
  }
  return lease_->exporter->Handle(request, reply);
}

absl::Status Checkpointer::Handle(const v1::CommitRequest& request, v1::CheckpointInfo& reply) {
  const MutexLock lock(mutex_);
  ES_RETURN_IF_ERROR(Renew(request.lease()));
  const absl::StatusOr<Store::Committed> committed = store_.Commit(request);
  lease_->renewed = Clock::now();
  // An increment that lacks its base is followed by a full save.
  const bool will_retry =
      !request.increments().empty() && !absl::IsResourceExhausted(committed.status());
  ES_RETURN_IF_ERROR(will_retry ? committed.status() : NoteSave(committed.status()));
  lease_->committed = true;
  const v1::Manifest& manifest = committed->manifest;
  if (janitor_) janitor_->Retain({manifest.name(), request.keep(), committed->set_aside}, manifest);
  reply = InfoOf(manifest);
  Log(Level::kInfo, absl::StrCat("saved checkpoint '", manifest.name(), "'"));
  return absl::OkStatus();
}

}  // namespace embedshard::server
