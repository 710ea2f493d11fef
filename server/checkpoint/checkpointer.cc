#include "server/checkpoint/checkpointer.h"

#include <ctime>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/status_macros.h"
#include "server/checkpoint/manifest.h"
#include "server/checkpoint/saver.h"
#include "server/log.h"

namespace embedshard::server {
namespace {

constexpr std::chrono::seconds kLease(15);
// How long a call waits for its work before it reports progress.
constexpr std::chrono::milliseconds kPatience(200);
constexpr std::chrono::milliseconds kRecheck(1);

bool HasSucceeded(const auto& task) {
  return task && task->result.wait_for(std::chrono::seconds(0)) == std::future_status::ready &&
         task->result.get().ok();
}

}  // namespace

Checkpointer::Checkpointer(const std::string& directory, FileSystem& files, Shard& shard,
                           Writers& writers, Gate& gate)
    : enabled_(!directory.empty()),
      shard_(shard),
      writers_(writers),
      gate_(gate),
      store_(directory, files),
      folder_(store_, shard, writers) {}

absl::Status Checkpointer::CheckEnabled() const {
  if (enabled_) return shard_.health();
  return absl::FailedPreconditionError("the shard was started without --checkpoint_dir");
}

absl::StatusOr<Checkpointer::Lock> Checkpointer::Enter(uint64_t lease) {
  ES_RETURN_IF_ERROR(CheckEnabled());
  Lock lock(mutex_);
  if (!lease_ || lease_->id != lease) return absl::AbortedError("the lease has ended");
  if (!lease_->still) return absl::FailedPreconditionError("the shard has not paused yet");
  lease_->renewed = Clock::now();
  return lock;
}

absl::Status Checkpointer::Pursue(std::optional<Task>& task,
                                  std::function<absl::Status(Pacer&)> work,
                                  v1::Progress& progress) {
  if (!task) {
    task.emplace().pacer.stop = lease_->stop.get_token();
    task->result = std::async(std::launch::async, std::move(work), std::ref(task->pacer));
  }
  progress.set_done(task->result.wait_for(kPatience) == std::future_status::ready);
  progress.set_bytes(task->pacer.bytes);
  progress.set_total_bytes(progress.done() ? task->pacer.bytes : task->pacer.total_bytes);
  return progress.done() ? task->result.get() : absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::PauseRequest& request, v1::PauseResponse& reply) {
  ES_RETURN_IF_ERROR(CheckEnabled());
  const Lock lock(mutex_);
  // A repeat that the network has held up would stop updates until the lease ran out.
  if (request.lease() == returned_) return absl::AbortedError("the lease has ended");
  if (lease_ && lease_->id != request.lease()) {
    return absl::UnavailableError("another client is saving or restoring");
  }
  if (!lease_) {
    lease_.emplace(request.lease());
    paused_since_ = Clock::now();
  }
  lease_->renewed = Clock::now();
  // Once work has begun on the rows, a late repeat must let no update through.
  if (!lease_->saving && !lease_->verifying) {
    Pause pause;
    for (const v1::Position& position : request.catch_up()) {
      pause.catch_up[{position.writer(), position.first_rank()}] = position.number();
    }
    gate_.Close();
    writers_.SetPause(std::move(pause));
  }

  Writers::Cut cut;
  for (const auto deadline = Clock::now() + kPatience;; std::this_thread::sleep_for(kRecheck)) {
    const bool empty = gate_.Close();
    cut = writers_.cut();
    cut.done &= empty;
    if (cut.done || Clock::now() >= deadline) break;
  }
  lease_->still = cut.done;
  reply.set_done(lease_->still);
  reply.set_history_digest(cut.history_digest);
  reply.set_base(base_);
  for (const auto& [group, number] : cut.positions.catch_up) {
    v1::Position& position = *reply.add_positions();
    position.set_writer(group.first);
    position.set_first_rank(group.second);
    position.set_number(number);
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::SaveRequest& request, v1::SaveResponse& reply) {
  ES_ASSIGN_OR_RETURN(const Lock lock, Enter(request.lease()));
  if (lease_->verifying) return absl::FailedPreconditionError("the lease is for a restore");
  ES_RETURN_IF_ERROR(shard_.CheckCurrent(0));
  if (!lease_->saving) lease_->save_id = request.id();
  const auto save = [this, request, &saved = lease_->saved](Pacer& pacer) {
    // What a failed save has left may be what fills the disk.
    if (shard_.id().index == 0) ES_RETURN_IF_ERROR(store_.Sweep(request.id()));
    ES_ASSIGN_OR_RETURN(saved, SaveTables(shard_, store_, PartsFolder(request.id()),
                                          request.incremental() && base_ != 0, pacer));
    return absl::OkStatus();
  };
  v1::Progress progress;
  ES_RETURN_IF_ERROR(Pursue(lease_->saving, save, progress));
  if (progress.done()) reply = lease_->saved;
  *reply.mutable_progress() = progress;
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::CommitRequest& request, v1::CheckpointInfo& reply) {
  ES_ASSIGN_OR_RETURN(const Lock lock, Enter(request.lease()));
  ES_ASSIGN_OR_RETURN(const v1::Manifest manifest, store_.Commit(request));
  lease_->renewed = Clock::now();
  reply = InfoOf(manifest);
  Log(Level::kInfo, absl::StrCat("saved checkpoint '", manifest.name(), "'"));
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::VerifyRequest& request, v1::VerifyResponse& reply) {
  ES_ASSIGN_OR_RETURN(const Lock lock, Enter(request.lease()));
  if (lease_->saving) return absl::FailedPreconditionError("the lease is for a save");
  if (lease_->loader == nullptr) {
    v1::Manifest manifest;
    if (!request.name().empty()) {
      ES_ASSIGN_OR_RETURN(manifest, store_.Read(request.name()));
    }
    lease_->loader =
        std::make_unique<Loader>(std::move(manifest), request.current(), shard_, store_);
  }
  Loader& loader = *lease_->loader;
  *reply.mutable_checkpoint() = InfoOf(loader.manifest());
  ES_RETURN_IF_ERROR(Pursue(lease_->verifying, std::bind_front(&Loader::Verify, &loader),
                            *reply.mutable_progress()));
  reply.mutable_progress()->set_total_bytes(loader.bytes());
  return absl::OkStatus();
}

absl::Status Checkpointer::Replace(Loader& loader, uint64_t epoch, Pacer& pacer) {
  ES_RETURN_IF_ERROR(folder_.NoteServing());
  ES_RETURN_IF_ERROR(folder_.DropState());
  const std::string& name = loader.manifest().name();
  shard_.ChangeStanding([&](Standing& standing) {
    standing.loading = true;
    standing.needs_restore = absl::StrCat(
        "the shard needs a restore, as the last did not finish; restore checkpoint '", name, "'");
  });
  const absl::Cleanup done = [&] {
    shard_.ChangeStanding([](Standing& standing) { standing.loading = false; });
  };
  base_ = 0;
  writers_.Reset();
  ES_RETURN_IF_ERROR(loader.Load(pacer));
  SetBase(loader.manifest().id());
  shard_.ChangeStanding([&](Standing& standing) {
    standing.epoch = epoch;
    standing.restored = true;
    standing.needs_restore.clear();
  });
  Log(Level::kInfo, name.empty() ? "dropped all tables" : "restored checkpoint '" + name + "'");
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::LoadRequest& request, v1::Progress& reply) {
  ES_ASSIGN_OR_RETURN(const Lock lock, Enter(request.lease()));
  if (!HasSucceeded(lease_->verifying) || request.epoch() == 0) {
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
  const std::vector<std::shared_ptr<Table>> tables = shard_.Tables();
  Timing timing;
  const absl::Status status = shard_.Hold(tables, timing, [&](wire::Work& work) {
    for (const std::shared_ptr<Table>& table : tables) {
      ES_RETURN_IF_ERROR(table->TrackChanges(work.backend()));
    }
    return absl::OkStatus();
  });
  base_ = status.ok() ? id : 0;  // With none, the next save is a full one.
}

absl::Status Checkpointer::Handle(const v1::ResumeRequest& request, v1::ResumeResponse& /*reply*/) {
  const Lock lock(mutex_);
  if (!lease_ || lease_->id != request.lease()) return absl::OkStatus();
  returned_ = request.lease();
  const bool saved = lease_->saving.has_value();
  if (request.committed() && HasSucceeded(lease_->saving)) {
    SetBase(lease_->save_id);
    shard_.ChangeStanding([](Standing& s) { s.last_checkpoint_time = std::time(nullptr); });
  }
  EndLease();
  // Updates go on meanwhile, and no other save can begin.
  if (const absl::Status swept =
          saved && shard_.id().index == 0 ? store_.Sweep() : absl::OkStatus();
      !swept.ok()) {
    Log(Level::kWarning, "could not delete files that no checkpoint needs", swept);
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::ListCheckpointsRequest& /*request*/,
                                  v1::ListCheckpointsResponse& reply) {
  ES_RETURN_IF_ERROR(CheckEnabled());
  ES_ASSIGN_OR_RETURN(const std::vector<Store::Entry> entries, store_.List());
  for (const auto& [name, manifest] : entries) {
    if (!CheckCheckpointName(name).ok()) continue;
    v1::CheckpointInfo& info = *reply.add_checkpoints();
    if (manifest.ok()) info = InfoOf(*manifest);
    info.set_name(name);
    info.set_damage(std::string(manifest.status().message()));
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::Handle(const v1::DeleteCheckpointRequest& request,
                                  v1::DeleteCheckpointResponse& /*reply*/) {
  ES_ASSIGN_OR_RETURN(const Lock lock, Enter(request.lease()));
  return store_.Delete(request.name());
}

void Checkpointer::EndLease() {
  lease_->stop.request_stop();
  lease_.reset();
  paused_before_ = paused_before_.load() + (Clock::now() - paused_since_.exchange({}));
  gate_.Open();
  writers_.SetPause(std::nullopt);
}

void Checkpointer::Expire(Clock::time_point now) {
  const Lock lock(mutex_, std::try_to_lock);
  if (!lock || !lease_ || now - lease_->renewed < kLease) return;
  Log(Level::kWarning, "the client that was saving or restoring has gone; resuming");
  EndLease();
}

void Checkpointer::Stop() {
  const Lock lock(mutex_);
  if (lease_) EndLease();
}

double Checkpointer::paused_seconds() const {
  return std::chrono::duration<double>(paused_before_.load()).count();
}

}  // namespace embedshard::server
