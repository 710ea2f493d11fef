#include "client/admin/half_steps.h"

#include <algorithm>
#include <map>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/random_name.h"
#include "base/status_macros.h"
#include "client/admin/catalog.h"
#include "client/update/part_sender.h"
#include "embedshard/v1/checkpoint.pb.h"

namespace embedshard::client {
namespace {

// Its writer stands for plain updates, which have no job.
constexpr char kOwnJob[] = "embedshard heal";
// Shards that train differ for moments.
constexpr std::chrono::seconds kStillness(1);

// Each shard's digest, by job and table.
using Digests = std::map<std::pair<std::string, std::string>, std::vector<uint64_t>>;

absl::StatusOr<Digests> FindDiffering(const Session& session) {
  const auto replies =
      session.Broadcast<v1::AuditResponse>("Checkpoints/Audit", v1::AuditRequest());
  ES_RETURN_IF_ERROR(FirstError(replies));
  Digests digests;
  for (size_t shard = 0; shard < replies.size(); ++shard) {
    for (const v1::AuditResponse::Table& table : replies[shard]->tables()) {
      for (const auto& [job, history] : table.histories()) {
        digests.try_emplace({job, table.name()}, replies.size()).first->second[shard] =
            history.digest();
      }
    }
  }
  std::erase_if(digests, [](const auto& entry) {
    return std::ranges::min(entry.second) == std::ranges::max(entry.second);
  });
  return digests;
}

}  // namespace

absl::Status AcceptHalfSteps(const std::shared_ptr<Connection>& connection) {
  const std::shared_ptr<Session> session = connection->session();
  ES_ASSIGN_OR_RETURN(const Digests first, FindDiffering(*session));
  if (!first.empty()) std::this_thread::sleep_for(kStillness);
  ES_ASSIGN_OR_RETURN(const Digests second, FindDiffering(*session));
  ES_ASSIGN_OR_RETURN(const std::vector<TableStatus> tables, ListTables(*session));
  std::map<std::string, std::vector<std::string>> accepted;  // Tables, by job.
  for (const TableStatus& table : tables) accepted[kOwnJob].push_back(table.definition.name);
  for (const auto& [key, digests] : second) {
    if (first.contains(key) && first.at(key) == digests) accepted[key.first].push_back(key.second);
  }
  for (const auto& [job, names] : accepted) {
    WriterOptions options;
    options.id = NewRandomName();
    options.job = job;
    options.accept_half_step = true;
    for (const std::string& name : names) {
      ES_ASSIGN_OR_RETURN(Table table, OpenTable(connection, name));
      options.tables.push_back(std::move(table));
    }
    ES_ASSIGN_OR_RETURN(PartSender sender, PartSender::Open(*connection, options));
    ES_RETURN_IF_ERROR(sender.Close(/*leave=*/false));
  }
  return absl::OkStatus();
}

}  // namespace embedshard::client
