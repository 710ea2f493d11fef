// Checkpointer's part in restores.

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/log/log.h"
#include "base/status_macros.h"
#include "server/checkpoint/checkpointer.h"
#include "server/checkpoint/restore_plan.h"
#include "wire/stored/manifest.h"

namespace embedshard::server {
namespace {

// What a namespace says while it is being restored, and if that fails.
std::string UnfinishedMessage(const Loader& loader) {
  std::vector<std::string> names;
  for (const SharedTable& table : loader.tables()) names.push_back(table->first()->name());
  return absl::StrCat("the shard needs a restore, as the last did not finish; restore checkpoint '",
                      loader.manifest().name(), "'",
                      loader.partial()
                          ? absl::StrCat(" with the tables '", absl::StrJoin(names, "', '"), "'")
                          : "");
}

}  // namespace

absl::Status Checkpointer::Pursue(std::optional<LongTask>& task,
                                  std::function<absl::Status(Pacer&)> work,
                                  v1::Progress& progress) {
  if (!task) task.emplace(lease_->stop.get_token(), std::move(work));
  return task->Await(progress);
}

absl::Status Checkpointer::Handle(const v1::VerifyRequest& request, v1::VerifyResponse& reply) {
  const MutexLock lock(mutex_);
  ES_RETURN_IF_ERROR(Renew(request.lease()));
  if (lease_->saving) return absl::FailedPreconditionError("the lease is for a save");
  if (lease_->loader == nullptr) {
    v1::Manifest manifest;
    if (!request.name().empty()) {
      ES_ASSIGN_OR_RETURN(manifest, store_.Read(request.name()));
    }
    ES_RETURN_IF_ERROR(KeepNamedTables(request, manifest));
    ES_ASSIGN_OR_RETURN(std::vector<SharedTable> tables, PlanTables(manifest, request, shard_));
    auto loader = std::make_unique<Loader>(std::move(manifest), std::move(tables), state_, store_,
                                           space_, /*partial=*/!request.tables().empty());
    const std::string lost = shard_.standing(space_).needs_restore;
    if (loader->partial() && !lost.empty() && lost != UnfinishedMessage(*loader)) {
      return absl::FailedPreconditionError("restoring those tables is not enough: " + lost);
    }
    lease_->loader = std::move(loader);
  }
  Loader& loader = *lease_->loader;
  *reply.mutable_checkpoint() = InfoOf(loader.manifest());
  if (!request.rooms().empty()) reply.set_plan_digest(DigestOf(loader.tables()));
  const absl::Status verified = Pursue(lease_->verifying, std::bind_front(&Loader::Verify, &loader),
                                       *reply.mutable_progress());
  // Not all damage can be recorded, as when the disk is read-only.
  if (absl::IsDataLoss(verified) && loader.manifest().id() == base_) base_ = 0;
  ES_RETURN_IF_ERROR(verified);
  reply.mutable_progress()->set_total_bytes(loader.bytes());
  return absl::OkStatus();
}

absl::Status Checkpointer::Replace(Loader& loader, uint64_t epoch, Pacer& pacer) {
  ES_RETURN_IF_ERROR(folder_.Repair());
  ES_RETURN_IF_ERROR(folder_.NoteServing(space_));
  ES_RETURN_IF_ERROR(folder_.DropState());
  folder_.WriteMembership();  // It may be that of a fleet of another size.
  const std::string& name = loader.manifest().name();

  ES_RETURN_IF_ERROR(
      state_.Apply(change::BeginRestore{space_, UnfinishedMessage(loader)}).status());
  base_ = 0;
  if (const absl::Status loaded = loader.Load(pacer); !loaded.ok()) {
    state_.Apply(change::EndRestore{space_}).IgnoreError();
    return loaded;
  }
  if (!loader.partial()) SetBase(loader.manifest().id());
  // A namespace that is done with must not be found lost at every crash.
  if (!space_.empty() && loader.tables().empty()) folder_.NoteEmpty(space_);
  // A restore mends no disk, but a saver that had died no longer matters.
  if (absl::IsCancelled(last_save_.result())) last_save_.set_result(absl::OkStatus());
  ES_RETURN_IF_ERROR(state_.Apply(change::EndRestore{space_, epoch}).status());
  Log(Level::kInfo, name.empty() ? "dropped all tables" : "restored checkpoint '" + name + "'");
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::LoadRequest& request, v1::Progress& reply) {
  const MutexLock lock(mutex_);
  ES_RETURN_IF_ERROR(Renew(request.lease()));
  if (!lease_->verifying || !lease_->verifying->succeeded() || request.epoch() == 0) {
    return absl::FailedPreconditionError("want an epoch, and a checkpoint that has been verified");
  }
  Loader& loader = *lease_->loader;
  ES_RETURN_IF_ERROR(Pursue(
      lease_->loading,
      std::bind_front(&Checkpointer::Replace, this, std::ref(loader), request.epoch()), reply));
  reply.set_total_bytes(loader.bytes());
  return absl::OkStatus();
}

void Checkpointer::SetBase(uint64_t id) {
  std::vector<std::shared_ptr<TablePartition>> tables = shard_.Tables();
  std::erase_if(tables, [&](const auto& table) { return table->space() != space_; });
  Timing timing;
  const absl::Status status = shard_.Hold(tables, timing, [&](wire::Work& work) {
    for (const std::shared_ptr<TablePartition>& table : tables) {
      ES_RETURN_IF_ERROR(table->TrackChanges(work.backend()));
    }
    return absl::OkStatus();
  });
  base_ = status.ok() ? id : 0;  // With none, the next save is a full one.
}

}  // namespace embedshard::server
