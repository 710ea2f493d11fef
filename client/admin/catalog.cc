#include "client/admin/catalog.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "client/admin/census.h"
#include "client/carriers/warning.h"
#include "client/session/session.h"
#include "embedshard/v1/shard.pb.h"
#include "table/checks.h"
#include "wire/table_codec.h"

namespace embedshard::client {
namespace {

// What the shards together know of a table.
struct Survey {
  std::optional<v1::TableInfo> info;  // From the first shard that has it.
  std::optional<int> missing;         // The first shard that does not.
  std::optional<int> other;           // A shard that has another table of its name.
  bool changed = false;

  bool lost_a_part() const { return missing && changed; }
};

absl::StatusOr<Survey> Combine(const std::vector<absl::StatusOr<v1::TableInfo>>& replies) {
  Survey survey;
  for (int shard = 0; shard < std::ssize(replies); ++shard) {
    const absl::StatusOr<v1::TableInfo>& reply = replies[shard];
    if (absl::IsNotFound(reply.status())) {
      survey.missing = survey.missing.value_or(shard);
      continue;
    }
    ES_RETURN_IF_ERROR(reply.status());
    if (!survey.info) survey.info = *reply;
    if (reply->instance() != survey.info->instance()) survey.other = shard;
    survey.changed |= reply->changed();
  }
  return survey;
}

absl::Status CheckAgreement(const Session& session, const std::string& name, const Survey& survey) {
  if (survey.other) {
    return InTable(name, absl::FailedPreconditionError(absl::StrFormat(
                             "%s has a different table of this name; if `embedshard status` finds "
                             "the addresses to be of one fleet, drop it and create it again",
                             session.transport().label(*survey.other))));
  }
  if (survey.lost_a_part()) {
    return InTable(
        name, absl::DataLossError(absl::StrFormat(
                  "it has been trained or written, but %s no longer has its part; was "
                  "that shard restarted? Restore a checkpoint. Dropping the table starts again, "
                  "and loses the other shards' rows",
                  session.transport().label(*survey.missing))));
  }
  return absl::OkStatus();
}

absl::StatusOr<Survey> TakeSurvey(const Session& session, const std::string& name) {
  ES_RETURN_IF_ERROR(CheckName(name));
  auto request = session.NewRequest<v1::DescribeTableRequest>();
  request.mutable_table()->set_name(name);
  const auto ask = [&] {
    return Combine(session.Broadcast<v1::TableInfo>("Shard/DescribeTable", request));
  };
  ES_ASSIGN_OR_RETURN(Survey survey, ask());
  // Shards answer at different moments: one may have done so just before another client made the
  // table, and one just after it trained it. By now that table would be on all of them.
  if (survey.lost_a_part() || survey.other) {
    ES_ASSIGN_OR_RETURN(survey, ask());
  }
  ES_RETURN_IF_ERROR(CheckAgreement(session, name, survey));
  return survey;
}

absl::StatusOr<Table> HandleOf(const std::shared_ptr<Connection>& connection,
                               const v1::TableInfo& info, std::optional<float> lr = std::nullopt) {
  ES_ASSIGN_OR_RETURN(const TableDefinition definition, wire::Decode(info.definition()));
  const auto state = std::make_shared<TableState>(connection, definition, info.instance(), lr);
  connection->context().Track(state);
  return Table(state);
}

absl::StatusOr<TableLayout> Plan(const Session& session, const TableDefinition& definition) {
  ES_ASSIGN_OR_RETURN(const Infos infos, AskInfos(session.transport(), session.options()));
  Census census;
  if (session.shard_count() > 1) {
    ES_ASSIGN_OR_RETURN(census, TakeCensus(session, /*only_layouts=*/true));
  }
  std::erase_if(census.tables,
                [&](const PlacedTable& other) { return other.definition.name == definition.name; });
  return PlanNewTable(definition, census.tables, RoomsOf(infos));
}

// An older shard ignores what it does not know.
bool IsHonoured(const v1::TableDefinition& wanted, int64_t step, const v1::TableInfo& made) {
  const v1::Optimizer& optimizer = wanted.optimizer();
  const bool decays =
      optimizer.weight_decay() > 0 && optimizer.weight_decay_mode() != v1::Optimizer::NONE;
  return made.definition().keys().unknown_as_zeros() == wanted.keys().unknown_as_zeros() &&
         (!decays || made.always_decays() || optimizer.kind() == v1::Optimizer::ROWWISE_ADAGRAD) &&
         (made.step() >= step || made.changed());
}

// Shard 0 settles races: the first creation to reach it fixes the definition and the instance,
// which `request` then takes to the others.
absl::StatusOr<v1::TableInfo> CreateParts(const Session& session, v1::CreateTableRequest& request) {
  const v1::TableDefinition wanted = request.definition();
  Requests first(session.shard_count(), nullptr);
  first[0] = &request;
  ES_ASSIGN_OR_RETURN(v1::TableInfo info,
                      std::move(session.Call<v1::TableInfo>("Shard/CreateTable", first)[0]));
  if (info.instance() != request.instance()) request.set_step(info.changed() ? 0 : info.step());
  request.set_instance(info.instance());
  *request.mutable_definition() = info.definition();
  *request.mutable_layout() = info.layout();

  Requests rest(session.shard_count(), &request);
  rest[0] = nullptr;
  std::vector<absl::StatusOr<v1::TableInfo>> replies =
      session.Call<v1::TableInfo>("Shard/CreateTable", rest);
  replies[0] = info;
  ES_ASSIGN_OR_RETURN(const Survey survey, Combine(replies));
  ES_RETURN_IF_ERROR(CheckAgreement(session, info.definition().name(), survey));
  for (int shard = 0; shard < session.shard_count(); ++shard) {
    if (!replies[shard].ok() || IsHonoured(wanted, request.step(), *replies[shard])) continue;
    return InTable(info.definition().name(),
                   absl::FailedPreconditionError(absl::StrCat(
                       session.transport().label(shard),
                       " is too old for this optimizer's weight decay, for unknown_as_zeros, or "
                       "for a table that starts at a step; upgrade it")));
  }
  for (int shard = 0; shard < session.shard_count(); ++shard) {
    if (!replies[shard].ok() || replies[shard]->warning().empty()) continue;
    Warn(absl::StrCat(session.transport().label(shard), ": ", replies[shard]->warning()));
    break;
  }
  return info;
}

absl::StatusOr<v1::TableInfo> FindOrCreate(Session& session, const TableDefinition& definition,
                                           int64_t step) {
  ES_RETURN_IF_ERROR(session.Refresh(/*restores=*/false));
  ES_RETURN_IF_ERROR(session.CheckWhole());
  ES_ASSIGN_OR_RETURN(const Survey survey, TakeSurvey(session, definition.name));

  if (session.version() == 0 && definition.optimizer.kind == Optimizer::Kind::kFtrl) {
    return InTable(definition.name,
                   absl::FailedPreconditionError(
                       "a shard is of release 0.1.0, which has no FTRL; upgrade it"));
  }
  auto request = session.NewRequest<v1::CreateTableRequest>();
  if (survey.info) {
    ES_ASSIGN_OR_RETURN(TableDefinition existing, wire::Decode(survey.info->definition()));
    existing.optimizer.lr = definition.optimizer.lr;
    ES_RETURN_IF_ERROR(CheckSameDefinition(existing, definition));
    if (!survey.missing) return *survey.info;
    // No row has changed, so the parts that are missing can be made exactly.
    *request.mutable_definition() = survey.info->definition();
    *request.mutable_layout() = survey.info->layout();
    request.set_instance(survey.info->instance());
    request.set_step(survey.info->step());
  } else {
    *request.mutable_definition() = wire::Encode(definition);
    request.set_instance(NewRandomName());
    request.set_step(step);
    if (definition.sharding == Sharding::kAuto && session.version() != 0) {
      const absl::StatusOr<TableLayout> layout = Plan(session, definition);
      // Another client may have made it meanwhile, and so have taken the room.
      if (absl::IsResourceExhausted(layout.status()) &&
          TakeSurvey(session, definition.name).value_or(Survey()).info) {
        return FindOrCreate(session, definition, step);
      }
      ES_RETURN_IF_ERROR(layout.status());
      *request.mutable_layout() = wire::Encode(*layout);
    }
  }
  absl::StatusOr<v1::TableInfo> info = CreateParts(session, request);
  if (info.ok()) return info;

  // A shard that this cannot reach keeps an unchanged part, which the next creation takes up.
  auto undo = session.NewRequest<v1::DropTableRequest>();
  undo.mutable_table()->set_name(definition.name);
  undo.mutable_table()->set_instance(request.instance());
  undo.set_only_if_unchanged(true);
  session.Broadcast<v1::DropTableResponse>("Shard/DropTable", undo);
  return info;
}

absl::StatusOr<v1::TableInfo> Find(const Session& session, const std::string& name) {
  ES_ASSIGN_OR_RETURN(const Survey survey, TakeSurvey(session, name));
  ES_RETURN_IF_ERROR(session.CheckWhole());
  if (!survey.info) return InTable(name, absl::NotFoundError("no such table"));
  if (survey.missing) {
    return InTable(name, absl::NotFoundError(absl::StrFormat(
                             "%s does not have it yet; creating the table completes it",
                             session.transport().label(*survey.missing))));
  }
  return *survey.info;
}

}  // namespace

absl::StatusOr<Table> CreateTable(const std::shared_ptr<Connection>& connection,
                                  const TableDefinition& definition, int64_t step) {
  ES_RETURN_IF_ERROR(CheckDefinition(definition));
  ES_RETURN_IF_ERROR(InTable(definition.name, CheckFirstStep(step)));
  return connection->Following([&](Session& session) -> absl::StatusOr<Table> {
    ES_ASSIGN_OR_RETURN(const v1::TableInfo info, FindOrCreate(session, definition, step));
    ES_RETURN_IF_ERROR(session.NoteLayout(info));
    WarnOfIdleDecay(definition.name, definition.optimizer);
    return HandleOf(connection, info, definition.optimizer.lr);
  });
}

absl::StatusOr<Table> OpenTable(const std::shared_ptr<Connection>& connection,
                                const std::string& name) {
  return connection->Following([&](Session& session) -> absl::StatusOr<Table> {
    ES_ASSIGN_OR_RETURN(const v1::TableInfo info, Find(session, name));
    ES_RETURN_IF_ERROR(session.NoteLayout(info));
    return HandleOf(connection, info);
  });
}

absl::Status DropTable(Session& session, const std::string& name) {
  ES_RETURN_IF_ERROR(CheckName(name));
  ES_RETURN_IF_ERROR(session.CatchUp());
  auto question = session.NewRequest<v1::DescribeTableRequest>();
  question.mutable_table()->set_name(name);
  const auto infos = session.Broadcast<v1::TableInfo>("Shard/DescribeTable", question);
  // With the instance, a retry cannot drop a later table of the name.
  std::vector<v1::DropTableRequest> messages(infos.size(),
                                             session.NewRequest<v1::DropTableRequest>());
  Requests requests(infos.size(), nullptr);
  for (size_t shard = 0; shard < infos.size(); ++shard) {
    if (absl::IsNotFound(infos[shard].status())) continue;
    ES_RETURN_IF_ERROR(infos[shard].status());
    *messages[shard].mutable_table() = question.table();
    messages[shard].mutable_table()->set_instance(infos[shard]->instance());
    requests[shard] = &messages[shard];
  }
  if (std::ranges::count(requests, nullptr) == std::ssize(requests)) {
    return InTable(name, absl::NotFoundError("no such table"));
  }
  for (const auto& reply : session.Call<v1::DropTableResponse>("Shard/DropTable", requests)) {
    if (!absl::IsNotFound(reply.status())) ES_RETURN_IF_ERROR(reply.status());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<TableStatus>> ListTables(Session& session) {
  ES_RETURN_IF_ERROR(session.CatchUp());
  const auto replies = session.Broadcast<v1::ListTablesResponse>(
      "Shard/ListTables", session.NewRequest<v1::ListTablesRequest>());
  ES_RETURN_IF_ERROR(FirstError(replies));
  std::map<std::pair<std::string, uint64_t>, TableStatus> found;  // By name and instance.
  for (int shard = 0; shard < session.shard_count(); ++shard) {
    for (const v1::TableInfo& info : replies[shard]->tables()) {
      TableStatus& table = found[{info.definition().name(), info.instance()}];
      ES_ASSIGN_OR_RETURN(table.definition, wire::Decode(info.definition()));
      table.steps.resize(session.shard_count(), -1);
      table.steps[shard] = info.step();
      table.memory_bytes += info.memory_bytes();
      table.host_memory_bytes += info.host_memory_bytes();
      table.rows = table.definition.keys ? table.rows + info.rows() : table.definition.rows;
    }
  }
  std::vector<TableStatus> tables;
  for (auto& [key, table] : found) tables.push_back(std::move(table));
  return tables;
}

void WarnOfIdleDecay(const std::string& table, const Optimizer& optimizer) {
  if (optimizer.weight_decay == 0 || optimizer.weight_decay_mode != Optimizer::Decay::kNone) return;
  Warn(absl::StrCat("table '", table,
                    "': weight_decay does nothing without a weight_decay_mode of 'l2' or "
                    "'decoupled'"));
}

}  // namespace embedshard::client
