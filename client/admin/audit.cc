#include "client/admin/audit.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/admin/positions.h"
#include "client/carriers/interruption.h"
#include "client/carriers/warning.h"
#include "client/transport/discovery.h"
#include "client/transport/transport.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "embedshard/v1/shard.pb.h"

namespace embedshard::client {
namespace {

constexpr std::chrono::milliseconds kRecheck(50);

template <typename Reply>
Replies<Reply> AskAll(Transport& transport, const FleetOptions& options, const char* method,
                      const google::protobuf::MessageLite& request) {
  return transport.Ask<Reply>(
      {absl::StrCat("/embedshard.v1.", method), options.timeout, options.retry_timeout},
      Requests(transport.size(), &request));
}

// Follows the updates that some shard had when it first looked.
class LateUpdates {
 public:
  LateUpdates(Transport& transport, const FleetOptions& options)
      : transport_(transport), options_(options) {}

  // Asks the shards, and returns what one of them lacks, or nothing.
  absl::StatusOr<std::string> Look() {
    while (true) {
      v1::AuditRequest request;
      if (wanted_) Encode(*wanted_, *request.mutable_reached());
      replies_ = AskAll<v1::AuditResponse>(transport_, options_, "Checkpoints/Audit", request);
      all_answered_ = true;
      for (auto& reply : replies_) {
        if (!absl::IsUnimplemented(reply.status())) continue;  // As release 0.1.0 answers.
        reply.emplace();
        all_answered_ = false;
      }
      ES_RETURN_IF_ERROR(FirstError(replies_));
      Positions furthest;
      Advance(replies_, furthest);
      // A writer that has gone on has heard from every shard, and one that is not listed is lost.
      const auto settled = [&](const auto& entry) { return furthest[entry.first] != entry.second; };
      if (!wanted_) {
        wanted_ = furthest;
      } else if (std::string lack = FirstLack();
                 lack.empty() || std::erase_if(*wanted_, settled) == 0) {
        return lack;
      }
    }
  }

  const Replies<v1::AuditResponse>& replies() const { return replies_; }
  bool all_answered() const { return all_answered_; }

 private:
  std::string FirstLack() const {
    for (int shard = 0; shard < transport_.size(); ++shard) {
      if (replies_[shard]->behind().empty()) continue;
      return absl::StrFormat(
          "%s lacks %s that other shards have: it is late, or its client has died and left half a "
          "step",
          transport_.label(shard), replies_[shard]->behind());
    }
    return "";
  }

  Transport& transport_;
  const FleetOptions& options_;
  std::optional<Positions> wanted_;
  Replies<v1::AuditResponse> replies_;
  bool all_answered_ = false;
};

// One table on one shard. Either may be null.
struct Holding {
  const v1::TableInfo* info = nullptr;
  const v1::AuditResponse::Table* record = nullptr;
};

// Each shard's value, or nothing if all are the same.
std::string Differing(std::span<const Holding> holdings, const auto& value_of) {
  std::vector<int64_t> values;
  for (const Holding& holding : holdings) values.push_back(value_of(holding));
  return std::ranges::min(values) == std::ranges::max(values) ? "" : absl::StrJoin(values, ", ");
}

// The text changes with the shards' counts, so the same text twice means that nothing has moved.
std::string FindHalfStep(std::span<const Holding> holdings, bool with_records) {
  std::set<std::string> jobs;
  for (const Holding& holding : holdings) {
    if (!with_records || holding.record == nullptr) continue;
    for (const auto& [job, history] : holding.record->histories()) jobs.insert(job);
  }
  for (const std::string& job : jobs) {
    const auto history = [&](const Holding& holding) {
      const bool has = holding.record != nullptr && holding.record->histories().contains(job);
      return has ? holding.record->histories().at(job) : v1::History();
    };
    const auto digest = [&](const Holding& h) { return static_cast<int64_t>(history(h).digest()); };
    if (Differing(holdings, digest).empty()) continue;
    return absl::StrFormat("they have applied different updates of job '%s' (%s)", job,
                           absl::StrJoin(holdings, ", ", [&](std::string* out, const Holding& h) {
                             absl::StrAppend(out, history(h).updates());
                           }));
  }
  const std::string steps = Differing(holdings, [](const Holding& h) { return h.info->step(); });
  const auto since_accepted = [](const Holding& holding) {
    return holding.info->step() - (holding.record != nullptr ? holding.record->accepted_step() : 0);
  };
  if (steps.empty() || Differing(holdings, since_accepted).empty()) return "";
  return "they are at steps " + steps;
}

struct Differences {
  std::set<std::string> tables;
  std::set<std::string> updates;
};

void Compare(const std::string& name, std::span<const Holding> holdings, const Transport& transport,
             bool with_records, Differences& found) {
  const auto present = [](const Holding& holding) { return holding.info != nullptr; };
  const v1::TableInfo& first = *std::ranges::find_if(holdings, present)->info;
  const bool changed = std::ranges::any_of(holdings, [&](const Holding& holding) {
    return present(holding) && holding.info->changed();
  });
  for (int shard = 0; shard < transport.size(); ++shard) {
    const v1::TableInfo* const info = holdings[shard].info;
    if (info != nullptr && info->instance() == first.instance()) continue;
    found.tables.insert(absl::StrFormat(
        "table '%s': %s %s", name, transport.label(shard),
        info != nullptr ? "has a different table of this name; are the addresses of two fleets?"
        : changed       ? "has lost its part; restore a checkpoint"
                        : "lacks its part; creating the table again completes it"));
    return;
  }
  if (const std::string half = FindHalfStep(holdings, with_records); !half.empty()) {
    found.updates.insert(
        absl::StrFormat("table '%s': the shards hold half a step, as %s; run `embedshard heal`, "
                        "and if that stays, restore a checkpoint or add --accept_half_step",
                        name, half));
  }
}

absl::StatusOr<Differences> CompareTables(Transport& transport, const FleetOptions& options,
                                          const LateUpdates& audit) {
  const auto lists = AskAll<v1::ListTablesResponse>(transport, options, "Shard/ListTables",
                                                    v1::ListTablesRequest());
  ES_RETURN_IF_ERROR(FirstError(lists));
  std::map<std::string, std::vector<Holding>> tables;
  for (int shard = 0; shard < transport.size(); ++shard) {
    for (const v1::TableInfo& info : lists[shard]->tables()) {
      tables.try_emplace(info.definition().name(), transport.size()).first->second[shard].info =
          &info;
    }
    for (const v1::AuditResponse::Table& record : audit.replies()[shard]->tables()) {
      if (tables.contains(record.name())) tables[record.name()][shard].record = &record;
    }
  }
  Differences found;
  for (const auto& [name, holdings] : tables) {
    Compare(name, holdings, transport, audit.all_answered(), found);
  }
  return found;
}

absl::Status CheckOneDirectory(const Transport& transport,
                               const Replies<v1::AuditResponse>& replies) {
  for (int shard = 1; shard < transport.size(); ++shard) {
    const v1::AuditResponse& first = *replies[0];
    const v1::AuditResponse& other = *replies[shard];
    // A directory that a shard has lost, or that shard 0 could not name, tells nothing.
    const bool named =
        first.directory() != 0 && (other.directory() != 0 || other.save_failure().empty());
    if (first.has_directory() == other.has_directory() &&
        (!named || first.directory() == other.directory())) {
      continue;
    }
    return absl::FailedPreconditionError(
        absl::StrFormat("%s and %s do not share one --checkpoint_dir: the addresses are of two "
                        "different fleets, or "
                        "this one cannot be saved",
                        transport.label(0), transport.label(shard)));
  }
  return absl::OkStatus();
}

void FindFailingSaves(const Transport& transport, const Replies<v1::AuditResponse>& replies,
                      std::vector<std::string>& causes) {
  for (int shard = 0; shard < transport.size(); ++shard) {
    if (replies[shard]->save_failure().empty()) continue;
    causes.push_back(absl::StrFormat("%s: %s; mend that, and run `embedshard save`",
                                     transport.label(shard), replies[shard]->save_failure()));
    break;
  }
  for (const v1::CheckpointInfo& info : replies[0]->damaged()) Warn(DamageText(info));
  if (!replies[0]->damaged().empty() && replies[0]->usable_checkpoints() == 0) {
    causes.emplace_back("every checkpoint is damaged; run `embedshard save`");
  }
}

// Returns the differences that have stayed as they were, from now until the timeout.
absl::StatusOr<std::vector<std::string>> FindLastingDifferences(Transport& transport,
                                                                const FleetOptions& options,
                                                                LateUpdates& audit, bool paused) {
  const Clock::time_point deadline = Clock::now() + options.timeout;
  std::optional<Differences> lasting;
  for (;; std::this_thread::sleep_for(kRecheck)) {
    ES_ASSIGN_OR_RETURN(std::string late, audit.Look());
    const absl::StatusOr<Differences> now = CompareTables(transport, options, audit);
    const bool timed_out = Clock::now() >= deadline;
    // A restore stops shards at different updates, and then hides their tables for a time.
    if (timed_out) paused |= AnyIsPaused(AskShards(transport, options.timeout, {}));
    if (paused && absl::IsUnavailable(now.status())) return std::vector<std::string>();
    ES_RETURN_IF_ERROR(now.status());
    if (!lasting) lasting = *now;
    std::erase_if(lasting->tables, [&](const auto& text) { return !now->tables.contains(text); });
    std::erase_if(lasting->updates,
                  [&](const auto& text) { return paused || !now->updates.contains(text); });
    std::vector<std::string> causes(lasting->tables.begin(), lasting->tables.end());
    causes.insert(causes.end(), lasting->updates.begin(), lasting->updates.end());
    if (causes.empty() && !late.empty() && !paused) causes.push_back(std::move(late));
    if (causes.empty() || timed_out) return causes;
  }
}

}  // namespace

std::string DamageText(const v1::CheckpointInfo& info) {
  return absl::StrCat("checkpoint '", info.name(), "' is damaged: ", info.damage(),
                      info.file_damage());
}

absl::Status AuditFleet(const FleetOptions& options, std::span<const ShardStatus> shards) {
  constexpr size_t kMostCauses = 5;
  ES_ASSIGN_OR_RETURN(const auto transport, OpenTransport(options, /*wait=*/false));
  std::vector<int> indices;
  for (const ShardStatus& shard : shards) indices.push_back(shard.info->index);
  if (std::ssize(indices) != transport->size()) return absl::AbortedError("the fleet has changed");
  transport->Reorder(indices);

  LateUpdates audit(*transport, options);
  ES_RETURN_IF_ERROR(audit.Look().status());
  if (audit.all_answered()) ES_RETURN_IF_ERROR(CheckOneDirectory(*transport, audit.replies()));
  ES_ASSIGN_OR_RETURN(std::vector<std::string> causes,
                      FindLastingDifferences(*transport, options, audit, AnyIsPaused(shards)));
  if (const size_t count = causes.size(); count > kMostCauses) {
    causes.resize(kMostCauses);
    causes.push_back(absl::StrCat("and ", count - kMostCauses, " more tables differ"));
  }
  FindFailingSaves(*transport, audit.replies(), causes);
  return causes.empty() ? absl::OkStatus() : absl::DataLossError(absl::StrJoin(causes, "\n"));
}

absl::Status CheckOneDirectory(Transport& transport, const FleetOptions& options) {
  const auto replies =
      AskAll<v1::AuditResponse>(transport, options, "Checkpoints/Audit", v1::AuditRequest());
  ES_RETURN_IF_ERROR(FirstError(replies));
  return CheckOneDirectory(transport, replies);
}

absl::Status AwaitLateUpdates(Transport& transport, const FleetOptions& options,
                              std::chrono::milliseconds patience) {
  const Clock::time_point start = Clock::now();
  Interruption interrupted(options.interrupted);
  for (LateUpdates audit(transport, options); !interrupted();
       std::this_thread::sleep_for(kRecheck)) {
    ES_ASSIGN_OR_RETURN(const std::string late, audit.Look());
    if (late.empty()) return absl::OkStatus();
    if (std::chrono::ceil<std::chrono::milliseconds>(Clock::now() - start) > patience) {
      return absl::DeadlineExceededError(late);
    }
  }
  return Interrupted();
}

}  // namespace embedshard::client
