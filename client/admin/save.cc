#include "client/admin/save.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/random_name.h"
#include "client/admin/audit.h"
#include "client/admin/long_calls.h"
#include "client/carriers/warning.h"
#include "client/transport/discovery.h"
#include "client/update/healing.h"
#include "table/checks.h"
#include "wire/checkpoint_name.h"

namespace embedshard::client {
namespace {

// A restore reads them all.
constexpr int kMostIncrements = 16;

// Joins the shards' lists. A table that is still being created on some is left out.
absl::Status MergeTables(const Replies<v1::SaveResponse>& replies, v1::CommitRequest& request) {
  std::map<std::string, std::vector<const v1::SavedTable*>> parts;
  std::set<std::string> increments;
  for (const auto& reply : replies) {
    for (const v1::SavedTable& table : reply->tables()) {
      parts[table.definition().name()].push_back(&table);
    }
    increments.insert(reply->increments().begin(), reply->increments().end());
  }
  for (const auto& [name, tables] : parts) {
    v1::SavedTable merged = *tables[0];
    bool whole = tables.size() == replies.size();
    bool one_step = true;
    for (const v1::SavedTable* table : std::span(tables).subspan(1)) {
      whole &= table->instance() == merged.instance();
      one_step &= table->step() == merged.step();
      merged.set_step(std::max(merged.step(), table->step()));
      merged.set_changed(merged.changed() || table->changed());
      merged.mutable_files()->MergeFrom(table->files());
    }
    if (!whole && merged.changed()) {
      return InTable(name, absl::DataLossError("some shards lack their parts of it; drop it, or "
                                               "restore a checkpoint, before saving"));
    }
    if (whole && !one_step) {
      Warn(absl::StrCat("table '", name,
                        "': its shards are at different steps, so the checkpoint "
                        "holds half a step"));
    }
    if (whole) *request.mutable_manifest()->add_tables() = std::move(merged);
  }
  for (const std::string& name : increments) request.add_increments(name);
  return absl::OkStatus();
}

// One save, with what its attempts learn.
class Saver {
 public:
  Saver(Connection& connection, std::string name, SaveOptions options)
      : connection_(connection),
        session_(connection.session()),
        name_(std::move(name)),
        options_(std::move(options)) {}

  // Makes `attempt`, which begins with Cut, until it neither loses its lease nor meets a late
  // update.
  absl::StatusOr<Checkpoint> Persist(absl::FunctionRef<absl::StatusOr<Checkpoint>()> attempt) {
    ES_RETURN_IF_ERROR(CheckCheckpointName(name_));
    if (options_.keep < 0) {
      return absl::InvalidArgumentError("keep is negative, want 0 for all, or more");
    }
    ES_RETURN_IF_ERROR(AwaitSaves(*session_));
    ES_RETURN_IF_ERROR(session_->CatchUp());
    for (int round = 1;; ++round) {
      absl::StatusOr<Checkpoint> saved = WhileLeasesEnd(attempt);
      if (!std::exchange(late_, false) || round == Lease::kAttempts) return saved;
      lease_.reset();  // So that other jobs go on meanwhile.
      Notice("the save is waiting for an update that has reached only some shards");
      const absl::Status waited =
          AwaitLateUpdates(session_->transport(), session_->options(), session_->options().timeout);
      if (!absl::IsDeadlineExceeded(waited)) ES_RETURN_IF_ERROR(waited);
      if (waited.ok()) continue;
      return absl::DeadlineExceededError(
          absl::StrCat(waited.message(),
                       ", so nothing was saved; save again, or if that client is dead restore a "
                       "checkpoint or run `embedshard heal --accept_half_step`"));
    }
  }

  // Returns once every shard has its snapshot.
  absl::Status Cut() {
    lease_.reset();
    ES_ASSIGN_OR_RETURN(session_, connection_.Current());
    bool& incremental = options_.incremental;
    v1::ListCheckpointsResponse existing;
    if (incremental) {
      v1::ListCheckpointsRequest list;
      list.set_only_base(true);
      ES_ASSIGN_OR_RETURN(existing, session_->CallOne<v1::ListCheckpointsResponse>(
                                        0, "Checkpoints/ListCheckpoints", list));
    }
    ES_RETURN_IF_ERROR(HealFirst());
    ES_ASSIGN_OR_RETURN(Replies<v1::PauseResponse> paused, lease_.emplace(*session_).Take());
    // With the lease no restore can begin, and an earlier one must have reached every shard.
    ES_RETURN_IF_ERROR(session_->Refresh(/*restores=*/false));
    ES_RETURN_IF_ERROR(session_->CheckWhole());
    ES_ASSIGN_OR_RETURN(paused, lease_->CatchUp(paused));
    ES_RETURN_IF_ERROR(CheckOneStep(paused));
    base_ = paused[0]->base();
    incremental &= std::ranges::any_of(existing.checkpoints(), [&](const v1::CheckpointInfo& info) {
      return base_ != 0 && info.id() == base_ && info.increments() < kMostIncrements &&
             info.file_damage().empty();
    });
    for (const auto& reply : paused) incremental &= reply->base() == base_;

    request_.set_lease(lease_->id());
    request_.set_id(NewRandomName());
    request_.set_incremental(incremental);
    return FirstError(session_->Broadcast<v1::SaveResponse>("Checkpoints/Save", request_));
  }

  // Follows Cut, and gives the lease back. `interrupted` is as in CallOptions.
  absl::StatusOr<Checkpoint> Finish(const std::function<bool()>* interrupted) {
    const absl::StatusOr<v1::CheckpointInfo> info = WriteAndCommit(interrupted);
    if (info.ok()) lease_->set_committed();
    const std::vector<v1::CheckpointInfo> damaged = lease_->Release();
    ES_RETURN_IF_ERROR(info.status());
    // Retention reads what an increment builds on before it deletes the alternative.
    if (const auto own = std::ranges::find(damaged, info->id(), &v1::CheckpointInfo::id);
        own != damaged.end() && std::exchange(options_.incremental, false)) {
      return absl::AbortedError(DamageText(*own));
    }
    for (const v1::CheckpointInfo& other : damaged) Warn(DamageText(other));
    return CheckpointOf(*info);
  }

 private:
  // Only a failure that asking again would just repeat ends the save here. A fleet that is being
  // restored is waited for, and one that has lost rows is reported, under the lease.
  absl::Status HealFirst() {
    absl::Status healed = Heal(*session_);
    if (absl::IsCancelled(healed) || absl::IsAborted(healed)) return healed;
    if (!absl::IsUnavailable(healed) && !absl::IsDeadlineExceeded(healed)) return absl::OkStatus();
    const auto shards = AskShards(session_->transport(), session_->options().timeout, {});
    const auto answered = [](const ShardStatus& shard) { return shard.info.ok(); };
    return std::ranges::all_of(shards, answered) ? absl::OkStatus() : healed;
  }

  absl::Status CheckOneStep(const Replies<v1::PauseResponse>& paused) {
    for (int shard = 0; shard < session_->shard_count(); ++shard) {
      if (paused[shard]->behind().empty()) continue;
      late_ = true;
      return absl::DeadlineExceededError(absl::StrCat(session_->transport().label(shard),
                                                      " keeps falling behind the other shards"));
    }
    return CheckNoHalfStep(paused, "nothing was saved");
  }

  absl::StatusOr<v1::CheckpointInfo> WriteAndCommit(const std::function<bool()>* interrupted) {
    ES_ASSIGN_OR_RETURN(const auto saved,
                        Pursue<v1::SaveResponse>(*session_, "Checkpoints/Save", request_,
                                                 options_.progress, interrupted));
    v1::CommitRequest commit;
    commit.set_lease(lease_->id());
    commit.set_base(base_);
    commit.set_keep(options_.keep);
    commit.mutable_manifest()->set_name(name_);
    commit.mutable_manifest()->set_id(request_.id());
    commit.mutable_manifest()->set_shard_count(session_->shard_count());
    ES_RETURN_IF_ERROR(MergeTables(saved, commit));
    CallOptions options = session_->OptionsFor("Checkpoints/Commit");
    options.interrupted = interrupted;
    Requests requests(session_->shard_count(), nullptr);
    requests[0] = &commit;
    auto info = std::move(session_->transport().Ask<v1::CheckpointInfo>(options, requests)[0]);
    // The base, or a file of it, is gone.
    if ((absl::IsFailedPrecondition(info.status()) || absl::IsDataLoss(info.status())) &&
        std::exchange(options_.incremental, false)) {
      return absl::AbortedError(info.status().message());
    }
    return info;
  }

  Connection& connection_;
  std::shared_ptr<Session> session_;
  const std::string name_;
  SaveOptions options_;
  bool late_ = false;  // The last attempt has failed because an update had not reached every shard.
  std::optional<Lease> lease_;
  uint64_t base_ = 0;
  v1::SaveRequest request_;
};

}  // namespace

absl::StatusOr<Checkpoint> Save(Connection& connection, const std::string& name,
                                const SaveOptions& options) {
  Saver saver(connection, name, options);
  return saver.Persist([&]() -> absl::StatusOr<Checkpoint> {
    ES_RETURN_IF_ERROR(saver.Cut());
    return saver.Finish(nullptr);
  });
}

absl::StatusOr<BegunSave> BeginSave(Connection& connection, const std::string& name,
                                    const SaveOptions& options) {
  const auto saver = std::make_shared<Saver>(connection, name, options);
  const auto cut = [&]() -> absl::StatusOr<Checkpoint> {
    ES_RETURN_IF_ERROR(saver->Cut());
    return Checkpoint();
  };
  ES_RETURN_IF_ERROR(saver->Persist(cut).status());
  // There is no second attempt: a later cut would not be of the step that the caller has noted.
  const auto checkpoint = std::make_shared<Checkpoint>();
  const auto finish = [saver, name, checkpoint](const Pipeline::Turn& /*turn*/) {
    const std::function<bool()> never;
    absl::StatusOr<Checkpoint> saved = saver->Finish(&never);
    if (saved.ok()) {
      *checkpoint = *std::move(saved);
      return absl::OkStatus();
    }
    const std::string message =
        absl::StrCat("the save of '", name, "' has failed: ", saved.status().message());
    Notice(message);  // Nobody may ever wait.
    return absl::Status(saved.status().code(), message);
  };
  return BegunSave{connection.context().pipeline().StartAtOnce(Pipeline::Kind::kSave, finish),
                   checkpoint};
}

absl::Status AwaitSaves(Session& session) {
  return session.context().pipeline().AwaitAll(Pipeline::Kind::kSave,
                                               session.options().interrupted);
}

}  // namespace embedshard::client
