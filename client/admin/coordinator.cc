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
#include "client/admin/census.h"
#include "client/admin/lease.h"
#include "client/admin/long_calls.h"
#include "client/carriers/warning.h"
#include "client/session/session.h"
#include "client/transport/discovery.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "embedshard/v1/shard.pb.h"
#include "table/checks.h"
#include "wire/checkpoint_name.h"
#include "wire/room_codec.h"
#include "wire/table_codec.h"

namespace embedshard::client {
namespace {

absl::StatusOr<v1::ListCheckpointsResponse> List(Session& session) {
  return session.CallOne<v1::ListCheckpointsResponse>(0, "Checkpoints/ListCheckpoints",
                                                      v1::ListCheckpointsRequest());
}

// The tables that a restore leaves alone must be whole, and at one step.
absl::Status TakeForSomeTables(Session& session, Lease& lease) {
  if (session.version() == 0) {
    return absl::FailedPreconditionError(
        "a shard is of release 0.1.0, which restores only all tables; upgrade it");
  }
  ES_ASSIGN_OR_RETURN(const Infos infos, AskInfos(session.transport(), session.options()));
  // Such a shard refuses, unless this is the restore that it has not finished.
  const auto lost = [](const v1::ShardInfo& info) { return !info.needs_restore().empty(); };
  if (std::ranges::any_of(infos, lost)) return lease.Take().status();
  ES_RETURN_IF_ERROR(lease.TakeAtOneStep("nothing was restored"));
  ES_RETURN_IF_ERROR(session.Refresh(/*restores=*/false));

  return session.CheckWhole();
}

void WarnOfChanges(const Session& session, const v1::VerifyRequest& before) {
  const auto now =
      session.CallOne<v1::ListTablesResponse>(0, "Shard/ListTables", v1::ListTablesRequest());
  if (!now.ok()) return;
  std::map<std::string, const v1::TableInfo*> earlier;
  for (const v1::TableInfo& info : before.current()) earlier[info.definition().name()] = &info;
  for (const v1::TableInfo& info : now->tables()) {
    const std::string& name = info.definition().name();
    if (!earlier.contains(name)) continue;
    const absl::StatusOr<TableDefinition> old = wire::Decode(earlier[name]->definition());
    const absl::StatusOr<TableDefinition> saved = wire::Decode(info.definition());
    if (!old.ok() || !saved.ok() || *old == *saved) continue;
    const auto text = [](std::string* out, const Difference& own) {
      absl::StrAppend(out, own.field, " from ", own.before, " to ", own.after);
    };
    Warn(absl::StrCat("table '", name, "': the restore has changed its ",
                      absl::StrJoin(DifferencesOf(*old, *saved), ", ", text),
                      CheckAlteration(*saved, *old).ok() ? "; alter it to go back" : ""));
  }
}

// An empty name restores no tables.
absl::StatusOr<Checkpoint> RestoreOnce(Session& session, const Restoring& what,
                                       const Progress& progress) {
  Lease lease(session);
  ES_RETURN_IF_ERROR(what.tables.empty() ? lease.Take().status()
                                         : TakeForSomeTables(session, lease));
  v1::VerifyRequest verify;
  verify.set_lease(lease.id());
  verify.set_name(what.name);
  verify.mutable_tables()->Add(what.tables.begin(), what.tables.end());
  ES_ASSIGN_OR_RETURN(const Infos infos, AskInfos(session.transport(), session.options()));
  std::vector<Room> rooms = RoomsOf(infos);
  std::set<std::string> known;
  const auto lists = session.Broadcast<v1::ListTablesResponse>(
      "Shard/ListTables", session.NewRequest<v1::ListTablesRequest>());
  for (size_t shard = 0; shard < lists.size(); ++shard) {
    const auto& reply = lists[shard];
    if (absl::IsDataLoss(reply.status())) continue;
    ES_RETURN_IF_ERROR(reply.status());
    for (const v1::TableInfo& info : reply->tables()) {
      if (known.insert(info.definition().name()).second) *verify.add_current() = info;
      const Bytes bytes{info.memory_bytes(), info.host_memory_bytes()};
      if (what.tables.empty() || std::ranges::count(what.tables, info.definition().name()) > 0) {
        rooms[shard].free = rooms[shard].free + bytes;
      } else {
        rooms[shard].total = rooms[shard].total - bytes;
      }
    }
  }
  for (const Room& room : rooms) {
    if (session.version() != 0) *verify.add_rooms() = wire::Encode(room);
  }

  // Each half of the work reads the files once.
  const auto report_from = [&](int halves) -> Progress {
    if (!progress) return nullptr;
    return [=](int64_t done, int64_t total) { progress(halves * total + done, 2 * total); };
  };
  ES_ASSIGN_OR_RETURN(const auto verified, Pursue<v1::VerifyResponse>(session, "Checkpoints/Verify",
                                                                      verify, report_from(0)));
  for (const auto& reply : verified) {
    if (reply->checkpoint().id() != verified[0]->checkpoint().id()) {
      return absl::FailedPreconditionError(
          "the shards see different checkpoints of that name; do they all share one directory?");
    }
    if (reply->plan_digest() != verified[0]->plan_digest()) {
      return absl::FailedPreconditionError(
          "the shards would place the tables differently; give them all one release");
    }
  }
  v1::LoadRequest load;
  load.set_lease(lease.id());
  load.set_epoch(NewRandomName());
  ES_RETURN_IF_ERROR(
      Pursue<v1::Progress>(session, "Checkpoints/Load", load, report_from(1)).status());
  ES_RETURN_IF_ERROR(session.Refresh(/*restores=*/true));
  ES_RETURN_IF_ERROR(session.Refresh(/*restores=*/false));  // Which names a new fleet.
  WarnOfChanges(session, verify);
  return CheckpointOf(verified[0]->checkpoint());
}

// What becomes of a step that is under way no longer matters, but its failure is still returned.
absl::StatusOr<Checkpoint> Replace(Session& session, const Restoring& what,
                                   const Progress& progress) {
  ES_RETURN_IF_ERROR(
      session.context().pipeline().AwaitAll(Pipeline::Kind::kStep, session.options().interrupted));
  return WhileLeasesEnd([&]() -> absl::StatusOr<Checkpoint> {
    if (session.transport().outdated()) return Outdated();
    return RestoreOnce(session, what, progress);
  });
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

absl::StatusOr<Checkpoint> Restore(Session& session, const Restoring& what,
                                   const Progress& progress) {
  for (const std::string& table : what.tables) ES_RETURN_IF_ERROR(CheckName(table));
  const absl::StatusOr<std::string> chosen = what.name.empty() ? NameOfLatest(session) : what.name;
  if (!chosen.ok()) return WithAnAlternative(session, chosen.status(), "");
  ES_RETURN_IF_ERROR(CheckCheckpointName(*chosen));
  absl::StatusOr<Checkpoint> restored = Replace(session, {*chosen, what.tables}, progress);
  if (!restored.ok()) return WithAnAlternative(session, restored.status(), *chosen);
  return restored;
}

absl::Status Reset(Session& session) { return Replace(session, {}, nullptr).status(); }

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
