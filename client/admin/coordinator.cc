#include "client/admin/coordinator.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "client/admin/audit.h"
#include "client/admin/lease.h"
#include "client/session/session.h"
#include "client/transport/warning.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "embedshard/v1/shard.pb.h"
#include "table/checks.h"
#include "wire/checkpoint_name.h"

namespace embedshard::client {
namespace {

// A restore reads them all.
constexpr int kMostIncrements = 16;

Checkpoint CheckpointOf(const v1::CheckpointInfo& info) {
  return {info.name(),
          info.time(),
          info.shard_count(),
          info.bytes(),
          info.written_bytes(),
          info.increments(),
          {info.steps().begin(), info.steps().end()},
          info.damage() + info.file_damage()};
}

v1::Progress ProgressOf(const v1::Progress& progress) { return progress; }
v1::Progress ProgressOf(const auto& reply) { return reply.progress(); }

// Makes a call on every shard until all are done.
template <typename Reply>
absl::StatusOr<Replies<Reply>> Pursue(Session& session, const char* method,
                                      const google::protobuf::MessageLite& request,
                                      const Progress& report) {
  for (Interruption interrupted(session.options().interrupted); !interrupted();) {
    Replies<Reply> replies = session.Broadcast<Reply>(method, request);
    ES_RETURN_IF_ERROR(FirstError(replies));
    v1::Progress all;
    all.set_done(true);
    for (const absl::StatusOr<Reply>& reply : replies) {
      const v1::Progress own = ProgressOf(*reply);
      all.set_done(all.done() && own.done());
      all.set_bytes(all.bytes() + own.bytes());
      all.set_total_bytes(all.total_bytes() + own.total_bytes());
    }
    if (report) report(all.bytes(), std::max(all.bytes(), all.total_bytes()));
    if (all.done()) return replies;
  }
  return Interrupted();
}

template <typename Attempt>
absl::StatusOr<Checkpoint> WhileLeasesEnd(Attempt attempt) {
  absl::StatusOr<Checkpoint> result = attempt();
  for (int n = 1; n < Lease::kAttempts && absl::IsAborted(result.status()); ++n) result = attempt();
  return result;
}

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

absl::StatusOr<v1::ListCheckpointsResponse> List(Session& session) {
  return session.CallOne<v1::ListCheckpointsResponse>(0, "Checkpoints/ListCheckpoints",
                                                      v1::ListCheckpointsRequest());
}

// What the attempts at one save learn.
struct Saving {
  bool incremental = false;
  bool late = false;  // The last has failed because an update had not reached every shard.
};

absl::Status CheckOneStep(const Session& session, const Replies<v1::PauseResponse>& paused,
                          Saving& saving) {
  for (int shard = 0; shard < session.shard_count(); ++shard) {
    if (paused[shard]->behind().empty()) continue;
    saving.late = true;
    return absl::DeadlineExceededError(
        absl::StrCat(session.transport().label(shard), " keeps falling behind the other shards"));
  }
  for (const auto& reply : paused) {
    if (reply->history_digest() == paused[0]->history_digest()) continue;
    return absl::DataLossError(
        "the shards hold half a step, which a trainer left as it died or has not completed within "
        "its timeout, so nothing was saved; restore a checkpoint, or open a writer with "
        "accept_half_step");
  }
  return absl::OkStatus();
}

absl::StatusOr<Checkpoint> SaveOnce(Session& session, const std::string& name,
                                    const SaveOptions& options, Saving& saving) {
  bool& incremental = saving.incremental;
  v1::ListCheckpointsResponse existing;
  if (incremental) {
    ES_ASSIGN_OR_RETURN(existing, List(session));
  }
  Lease lease(session);
  ES_ASSIGN_OR_RETURN(Replies<v1::PauseResponse> paused, lease.Take());
  // With the lease no restore can begin, and an earlier one must have reached every shard.
  ES_RETURN_IF_ERROR(session.Refresh(/*restores=*/false));
  ES_RETURN_IF_ERROR(session.CheckWhole());
  ES_ASSIGN_OR_RETURN(paused, lease.CatchUp(paused));
  ES_RETURN_IF_ERROR(CheckOneStep(session, paused, saving));
  const uint64_t base = paused[0]->base();
  incremental &= std::ranges::any_of(existing.checkpoints(), [&](const v1::CheckpointInfo& info) {
    return base != 0 && info.id() == base && info.increments() < kMostIncrements &&
           info.file_damage().empty();
  });
  for (const auto& reply : paused) incremental &= reply->base() == base;

  v1::SaveRequest request;
  request.set_lease(lease.id());
  request.set_id(NewRandomName());
  request.set_incremental(incremental);
  ES_ASSIGN_OR_RETURN(const auto saved, Pursue<v1::SaveResponse>(session, "Checkpoints/Save",
                                                                 request, options.progress));
  v1::CommitRequest commit;
  commit.set_lease(lease.id());
  commit.set_base(base);
  commit.set_keep(options.keep);
  commit.mutable_manifest()->set_name(name);
  commit.mutable_manifest()->set_id(request.id());
  commit.mutable_manifest()->set_shard_count(session.shard_count());
  ES_RETURN_IF_ERROR(MergeTables(saved, commit));
  const auto info = session.CallOne<v1::CheckpointInfo>(0, "Checkpoints/Commit", commit);
  // The base, or a file of it, is gone.
  if (incremental &&
      (absl::IsFailedPrecondition(info.status()) || absl::IsDataLoss(info.status()))) {
    incremental = false;
    return absl::AbortedError(info.status().message());
  }
  ES_RETURN_IF_ERROR(info.status());
  lease.set_committed();
  const std::vector<v1::CheckpointInfo> damaged = lease.Release();
  // Retention reads what an increment builds on before it deletes the alternative.
  if (const auto own = std::ranges::find(damaged, info->id(), &v1::CheckpointInfo::id);
      incremental && own != damaged.end()) {
    incremental = false;
    return absl::AbortedError(DamageText(*own));
  }
  for (const v1::CheckpointInfo& other : damaged) Warn(DamageText(other));
  return CheckpointOf(*info);
}

// An empty name restores no tables.
absl::StatusOr<Checkpoint> RestoreOnce(Session& session, const std::string& name,
                                       const Progress& progress) {
  Lease lease(session);
  ES_RETURN_IF_ERROR(lease.Take().status());
  v1::VerifyRequest verify;
  verify.set_lease(lease.id());
  verify.set_name(name);
  std::set<std::string> known;
  for (const auto& reply :
       session.Broadcast<v1::ListTablesResponse>("Shard/ListTables", v1::ListTablesRequest())) {
    if (absl::IsDataLoss(reply.status())) continue;
    ES_RETURN_IF_ERROR(reply.status());
    for (const v1::TableInfo& info : reply->tables()) {
      if (known.insert(info.definition().name()).second) *verify.add_current() = info;
    }
  }

  // Each half of the work reads the files once.
  const auto report_from = [&](int halves) -> Progress {
    if (!progress) return nullptr;
    return [=](int64_t done, int64_t total) { progress(halves * total + done, 2 * total); };
  };
  ES_ASSIGN_OR_RETURN(const auto verified, Pursue<v1::VerifyResponse>(session, "Checkpoints/Verify",
                                                                      verify, report_from(0)));
  for (const auto& reply : verified) {
    if (reply->checkpoint().id() == verified[0]->checkpoint().id()) continue;
    return absl::FailedPreconditionError(
        "the shards see different checkpoints of that name; do they all share one directory?");
  }
  v1::LoadRequest load;
  load.set_lease(lease.id());
  load.set_epoch(NewRandomName());
  ES_RETURN_IF_ERROR(
      Pursue<v1::Progress>(session, "Checkpoints/Load", load, report_from(1)).status());
  ES_RETURN_IF_ERROR(session.Refresh(/*restores=*/true));
  ES_RETURN_IF_ERROR(session.Refresh(/*restores=*/false));  // Which names a new fleet.
  return CheckpointOf(verified[0]->checkpoint());
}

// What becomes of a step that is under way no longer matters, but its failure is still returned.
absl::StatusOr<Checkpoint> Replace(Session& session, const std::string& name,
                                   const Progress& progress) {
  ES_RETURN_IF_ERROR(
      session.pipeline().AwaitAll(Pipeline::Kind::kStep, session.options().interrupted));
  return WhileLeasesEnd([&] { return RestoreOnce(session, name, progress); });
}

absl::StatusOr<std::string> NameOfLatest(Session& session) {
  ES_ASSIGN_OR_RETURN(const v1::ListCheckpointsResponse all, List(session));
  std::string latest;
  for (const v1::CheckpointInfo& info : all.checkpoints()) {
    // Its place in the order cannot be told, so it may be the latest.
    if (!info.damage().empty()) {
      return absl::DataLossError(info.damage() + "; name the checkpoint to restore");
    }
    if (!info.steps().empty()) latest = info.name();
  }
  if (!latest.empty()) return latest;
  return absl::NotFoundError(all.checkpoints().empty() ? "the fleet has no checkpoint"
                                                       : "the fleet has no checkpoint with tables");
}

// Going back further is the user's choice, as the model's dense part has to go back with it.
absl::Status WithAnAlternative(Session& session, const absl::Status& failure,
                               const std::string& name) {
  if (!absl::IsDataLoss(failure)) return failure;
  const absl::StatusOr<std::vector<Checkpoint>> all = ListCheckpoints(session);
  if (!all.ok()) return failure;
  for (const Checkpoint& saved : std::views::reverse(*all)) {
    if (saved.name == name || !saved.damage.empty() || saved.steps.empty()) continue;
    return absl::DataLossError(absl::StrCat(
        failure.message(), "; the latest that is not known to be damaged is '", saved.name, "'"));
  }
  return failure;
}

}  // namespace

absl::StatusOr<Checkpoint> Save(Session& session, const std::string& name,
                                const SaveOptions& options) {
  ES_RETURN_IF_ERROR(CheckCheckpointName(name));
  if (options.keep < 0)
    return absl::InvalidArgumentError("keep is negative, want 0 for all, or more");
  ES_RETURN_IF_ERROR(session.CatchUp());
  Saving saving{options.incremental};
  for (int attempt = 1;; ++attempt) {
    absl::StatusOr<Checkpoint> saved =
        WhileLeasesEnd([&] { return SaveOnce(session, name, options, saving); });
    if (!std::exchange(saving.late, false) || attempt == Lease::kAttempts) return saved;
    // With no pause, so that other jobs go on meanwhile.
    Notice("the save is waiting for an update that has reached only some shards");
    const absl::Status waited =
        AwaitLateUpdates(session.transport(), session.options(), session.options().timeout);
    if (!absl::IsDeadlineExceeded(waited)) ES_RETURN_IF_ERROR(waited);
    if (waited.ok()) continue;
    return absl::DeadlineExceededError(
        absl::StrCat(waited.message(),
                     ", so nothing was saved; save again, or if that client is dead restore a "
                     "checkpoint or open a writer with accept_half_step"));
  }
}

absl::StatusOr<Checkpoint> Restore(Session& session, const std::string& name,
                                   const Progress& progress) {
  const absl::StatusOr<std::string> chosen = name.empty() ? NameOfLatest(session) : name;
  if (!chosen.ok()) return WithAnAlternative(session, chosen.status(), "");
  ES_RETURN_IF_ERROR(CheckCheckpointName(*chosen));
  absl::StatusOr<Checkpoint> restored = Replace(session, *chosen, progress);
  if (!restored.ok()) return WithAnAlternative(session, restored.status(), *chosen);
  return restored;
}

absl::Status Reset(Session& session) { return Replace(session, "", nullptr).status(); }

absl::StatusOr<std::vector<Checkpoint>> ListCheckpoints(Session& session) {
  ES_ASSIGN_OR_RETURN(const v1::ListCheckpointsResponse reply, List(session));
  std::vector<Checkpoint> checkpoints;
  for (const v1::CheckpointInfo& info : reply.checkpoints())
    checkpoints.push_back(CheckpointOf(info));
  return checkpoints;
}

absl::Status Verify(Session& session, const std::string& name, const Progress& progress) {
  if (!name.empty()) ES_RETURN_IF_ERROR(CheckCheckpointName(name));
  v1::CheckFilesRequest request;
  request.set_check(NewRandomName());
  request.set_name(name);
  const auto checked =
      Pursue<v1::CheckFilesResponse>(session, "Checkpoints/CheckFiles", request, progress);
  if (absl::IsUnimplemented(checked.status())) {
    return absl::UnimplementedError("a shard is of release 0.1.0, which cannot verify; upgrade it");
  }
  ES_RETURN_IF_ERROR(checked.status());
  // One that has been deleted or replaced meanwhile has lost its files, and is not damaged.
  ES_ASSIGN_OR_RETURN(const v1::ListCheckpointsResponse now, List(session));
  std::map<std::string, std::string> damaged;
  for (const auto& reply : *checked) {
    for (const v1::CheckpointInfo& info : reply->damaged()) {
      const auto listed =
          std::ranges::find(now.checkpoints(), info.name(), &v1::CheckpointInfo::name);
      if (listed == now.checkpoints().end() || listed->id() != info.id()) continue;
      damaged.emplace(info.name(), DamageText(info));
    }
  }
  if (damaged.empty()) return absl::OkStatus();
  return absl::DataLossError(absl::StrJoin(
      damaged, "\n", [](std::string* out, const auto& entry) { out->append(entry.second); }));
}

absl::Status DeleteCheckpoint(Session& session, const std::string& name) {
  ES_RETURN_IF_ERROR(CheckCheckpointName(name));
  Lease lease(session);
  ES_RETURN_IF_ERROR(lease.Take().status());
  v1::DeleteCheckpointRequest request;
  request.set_lease(lease.id());
  request.set_name(name);
  return session.CallOne<v1::DeleteCheckpointResponse>(0, "Checkpoints/DeleteCheckpoint", request)
      .status();
}

}  // namespace embedshard::client
