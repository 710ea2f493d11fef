#include "client/coordinator.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "client/lease.h"
#include "client/session.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "embedshard/v1/shard.pb.h"
#include "kernels/status_macros.h"
#include "proto/checkpoint_name.h"
#include "proto/instance.h"
#include "proto/table_checks.h"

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
          info.damage()};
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
    for (const v1::SavedTable* table : std::span(tables).subspan(1)) {
      whole &= table->instance() == merged.instance();
      merged.set_step(std::max(merged.step(), table->step()));
      merged.set_changed(merged.changed() || table->changed());
      merged.mutable_files()->MergeFrom(table->files());
    }
    if (!whole && merged.changed()) {
      return InTable(name, absl::DataLossError("some shards lack their parts of it; drop it, or "
                                               "restore a checkpoint, before saving"));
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

absl::StatusOr<Checkpoint> SaveOnce(Session& session, const std::string& name,
                                    const SaveOptions& options, bool& incremental) {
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
  const uint64_t base = paused[0]->base();
  incremental &= std::ranges::any_of(existing.checkpoints(), [&](const v1::CheckpointInfo& info) {
    return base != 0 && info.id() == base && info.increments() < kMostIncrements;
  });
  for (const auto& reply : paused) {
    incremental &= reply->base() == base;
    if (reply->history_digest() == paused[0]->history_digest()) continue;
    return absl::DataLossError(
        "the shards hold half a step, which a trainer left as it died, so nothing was saved; "
        "restore a checkpoint, or open a writer with accept_half_step");
  }

  v1::SaveRequest request;
  request.set_lease(lease.id());
  request.set_id(NewInstance());
  request.set_incremental(incremental);
  ES_ASSIGN_OR_RETURN(const auto saved, lease.Pursue<v1::SaveResponse>("Checkpoints/Save", request,
                                                                       options.progress));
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
  ES_ASSIGN_OR_RETURN(const auto verified, lease.Pursue<v1::VerifyResponse>(
                                               "Checkpoints/Verify", verify, report_from(0)));
  for (const auto& reply : verified) {
    if (reply->checkpoint().id() == verified[0]->checkpoint().id()) continue;
    return absl::FailedPreconditionError(
        "the shards see different checkpoints of that name; do they all share one directory?");
  }
  v1::LoadRequest load;
  load.set_lease(lease.id());
  load.set_epoch(NewInstance());
  ES_RETURN_IF_ERROR(lease.Pursue<v1::Progress>("Checkpoints/Load", load, report_from(1)).status());
  ES_RETURN_IF_ERROR(session.Refresh(/*restores=*/true));
  return CheckpointOf(verified[0]->checkpoint());
}

// What becomes of a step that is under way no longer matters, but its failure is still returned.
absl::StatusOr<Checkpoint> Replace(Session& session, const std::string& name,
                                   const Progress& progress) {
  ES_RETURN_IF_ERROR(
      session.pipeline().AwaitAll(Pipeline::Kind::kStep, session.options().interrupted));
  return WhileLeasesEnd([&] { return RestoreOnce(session, name, progress); });
}

}  // namespace

absl::StatusOr<Checkpoint> Save(Session& session, const std::string& name,
                                const SaveOptions& options) {
  ES_RETURN_IF_ERROR(CheckCheckpointName(name));
  if (options.keep < 0)
    return absl::InvalidArgumentError("keep is negative, want 0 for all, or more");
  ES_RETURN_IF_ERROR(session.CatchUp());
  bool incremental = options.incremental;
  return WhileLeasesEnd([&] { return SaveOnce(session, name, options, incremental); });
}

absl::StatusOr<Checkpoint> Restore(Session& session, const std::string& name,
                                   const Progress& progress) {
  if (!name.empty()) {
    ES_RETURN_IF_ERROR(CheckCheckpointName(name));
    return Replace(session, name, progress);
  }
  ES_ASSIGN_OR_RETURN(const std::vector<Checkpoint> all, ListCheckpoints(session));
  if (all.empty()) return absl::NotFoundError("the fleet has no checkpoint");
  // Its place in the order cannot be told, so it may be the latest.
  if (!all.front().damage.empty()) {
    return absl::DataLossError(all.front().damage + "; name the checkpoint to restore");
  }
  return Replace(session, all.back().name, progress);
}

absl::Status Reset(Session& session) { return Replace(session, "", nullptr).status(); }

absl::StatusOr<std::vector<Checkpoint>> ListCheckpoints(Session& session) {
  ES_ASSIGN_OR_RETURN(const v1::ListCheckpointsResponse reply, List(session));
  std::vector<Checkpoint> checkpoints;
  for (const v1::CheckpointInfo& info : reply.checkpoints())
    checkpoints.push_back(CheckpointOf(info));
  return checkpoints;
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
