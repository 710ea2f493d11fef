#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/size_text.h"
#include "base/status_macros.h"
#include "client/admin/audit.h"
#include "client/cli/commands.h"
#include "client/cli/text.h"
#include "client/transport/discovery.h"

namespace embedshard::cli {
namespace {

// One number if the shards agree, and otherwise each shard's.
std::string StepText(const std::vector<int64_t>& steps) {
  if (std::ranges::min(steps) == std::ranges::max(steps)) return absl::StrCat(steps[0]);
  return absl::StrJoin(steps, ",", [](std::string* out, int64_t step) {
    absl::StrAppend(out, step < 0 ? "missing" : absl::StrCat(step));
  });
}

std::string StateOf(const absl::StatusOr<ShardInfo>& info) {
  if (!info.ok()) return absl::StatusCodeToString(info.status().code());
  if (!info->needs_restore.empty()) return "NEEDS_RESTORE";
  return info->paused && !info->saving ? "PAUSED" : "SERVING";
}

void PrintShardLines(const std::vector<ShardStatus>& shards) {
  std::vector<Line> lines = {{"ADDRESS", "STATE", "SHARD", "DEVICE", "TABLES", "TABLE MEMORY",
                              "FREE MEMORY", "CHECKPOINT", "VERSION"}};
  for (const auto& [address, info] : shards) {
    if (!info.ok()) {
      lines.push_back({address, StateOf(info)});
      continue;
    }
    lines.push_back({address, StateOf(info), absl::StrCat(info->index, "/", info->count),
                     absl::StrCat(info->device, " (", info->description, ")"),
                     absl::StrCat(info->tables), BytesText(info->table_bytes),
                     BytesText(info->free_bytes),
                     info->last_checkpoint_time > 0 ? TimeText(info->last_checkpoint_time) : "none",
                     info->version});
  }
  PrintColumns(lines);
}

// Only where some namespace is not the default one.
void PrintNamespaceLines(const std::vector<ShardStatus>& shards) {
  std::map<std::string, NamespaceInfo> sums;
  for (const auto& [address, info] : shards) {
    if (!info.ok()) continue;
    for (const NamespaceInfo& own : info->namespaces) {
      NamespaceInfo& sum = sums[own.name];
      sum.tables = std::max(sum.tables, own.tables);
      sum.table_bytes += own.table_bytes;
      sum.host_table_bytes += own.host_table_bytes;
      sum.needs_restore += own.needs_restore;
    }
  }
  if (sums.size() == sums.count("")) return;
  std::vector<Line> lines = {{"NAMESPACE", "STATE", "TABLES", "TABLE MEMORY", "HOST MEMORY"}};
  for (const auto& [name, sum] : sums) {
    lines.push_back(
        {name.empty() ? "(default)" : name, sum.needs_restore.empty() ? "SERVING" : "NEEDS_RESTORE",
         absl::StrCat(sum.tables), BytesText(sum.table_bytes), BytesText(sum.host_table_bytes)});
  }
  absl::PrintF("\n");
  PrintColumns(lines);
}

void AppendNamespaceJson(std::string* json, const NamespaceInfo& own) {
  absl::StrAppendFormat(
      json, R"({"name":%s,"tables":%d,"table_bytes":%d,"host_table_bytes":%d,"needs_restore":%s})",
      JsonString(own.name), own.tables, own.table_bytes, own.host_table_bytes,
      own.needs_restore.empty() ? "false" : "true");
}

using Copies = std::vector<CopyStatus>;  // Of one shard.

// How many copies could take over.
int64_t SparesOf(const Copies& copies) {
  return std::ranges::count_if(copies, [](const CopyStatus& copy) {
    return copy.info.ok() && copy.info->in_step && copy.info->role == CopyInfo::Role::kBackup;
  });
}

void PrintCopyLines(const std::vector<Copies>& shards) {
  std::vector<Line> lines = {{"COPY", "ROLE", "TERM", "LAG", "NOTE"}};
  for (const Copies& shard : shards) {
    for (const auto& [address, info] : shard) {
      if (!info.ok()) {
        lines.push_back({address, "down", "", "", std::string(info.status().message())});
        continue;
      }
      std::string note = info->problem;
      if (info->role == CopyInfo::Role::kPrimary && SparesOf(shard) == 0) {
        note = absl::StrCat("has no spare", note.empty() ? "" : "; ", note);
      }
      lines.push_back({address, NameOf(info->role), absl::StrCat(info->term),
                       absl::StrCat(info->lag_entries), note});
    }
  }
  if (lines.size() == 1) return;
  absl::PrintF("\n");
  PrintColumns(lines);
}

void AppendCopyJson(std::string* json, const CopyStatus& copy) {
  const auto& [address, info] = copy;
  absl::StrAppendFormat(json, R"({"address":%s,"role":"%s",)", JsonString(address),
                        info.ok() ? NameOf(info->role) : "down");
  if (!info.ok()) {
    absl::StrAppendFormat(json, R"("error":%s})", JsonString(std::string(info.status().message())));
    return;
  }
  absl::StrAppendFormat(
      json, R"("replica":%d,"term":%d,"in_step":%s,"lag_entries":%d,"problem":%s})", info->replica,
      info->term, info->in_step ? "true" : "false", info->lag_entries, JsonString(info->problem));
}

void AppendShardJson(std::string* json, const ShardStatus& shard, const Copies& copies) {
  const auto& [address, info] = shard;
  absl::StrAppendFormat(json, R"({"address":%s,"state":%s,)", JsonString(address),
                        JsonString(StateOf(info)));
  if (!copies.empty()) {
    absl::StrAppendFormat(json, R"("spares":%d,"copies":[%s],)", SparesOf(copies),
                          absl::StrJoin(copies, ",", AppendCopyJson));
  }
  if (!info.ok()) {
    absl::StrAppendFormat(json, R"("error":%s})", JsonString(std::string(info.status().message())));
    return;
  }
  absl::StrAppendFormat(json, R"("namespaces":[%s],)",
                        absl::StrJoin(info->namespaces, ",", AppendNamespaceJson));
  absl::StrAppendFormat(json,
                        R"("index":%d,"count":%d,"device":%s,"description":%s,"tables":%d,)"
                        R"("table_bytes":%d,"free_bytes":%d,"total_bytes":%d,)"
                        R"("last_checkpoint_time":%d,"version":%s})",
                        info->index, info->count, JsonString(info->device),
                        JsonString(info->description), info->tables, info->table_bytes,
                        info->free_bytes, info->total_bytes, info->last_checkpoint_time,
                        JsonString(info->version));
}

}  // namespace

absl::Status PrintStatus(const FleetOptions& options, bool json) {
  const absl::StatusOr<std::vector<ShardStatus>> probed = ProbeShards(options);
  const std::vector<ShardStatus> shards = probed.value_or(std::vector<ShardStatus>());
  absl::Status status = probed.ok() ? client::CheckFleet(shards) : probed.status();
  if (status.ok()) status = client::CheckHoldsAllUpdates(shards);
  if (status.ok()) status = client::AuditFleet(options, shards);
  std::vector<Copies> copies;
  if (std::ranges::any_of(
          shards, [](const auto& shard) { return absl::StrContains(shard.address, '|'); })) {
    copies = ProbeCopies(options).value_or(copies);
  }
  copies.resize(shards.size());
  if (json) {
    const auto append = [&](std::string* out, const ShardStatus& shard) {
      AppendShardJson(out, shard, copies[&shard - shards.data()]);
    };
    absl::PrintF("{\"healthy\":%s,\"error\":%s,\"shards\":[%s]}\n", status.ok() ? "true" : "false",
                 status.ok() ? "null" : JsonString(std::string(status.message())),
                 absl::StrJoin(shards, ",", append));
  } else if (probed.ok()) {
    PrintShardLines(shards);
    PrintNamespaceLines(shards);
    PrintCopyLines(copies);
  }
  return status;
}

absl::Status Switchover(const Fleet& fleet, const std::string& shard) {
  int index = 0;
  if (!absl::SimpleAtoi(shard, &index))
    return absl::InvalidArgumentError(absl::StrCat("got shard '", shard, "', want its index"));
  ES_RETURN_IF_ERROR(fleet.Switchover(index));
  PrintCopyLines({fleet.Copies()[index]});
  return absl::OkStatus();
}

absl::Status PrintTables(const Fleet& fleet) {
  ES_ASSIGN_OR_RETURN(const std::vector<TableStatus> tables, fleet.ListTables());
  std::vector<Line> lines = {
      {"NAME", "ROWS", "DIM", "DTYPE", "OPTIMIZER", "SHARDING", "STEP", "MEMORY"}};
  for (const auto& [table, steps, memory_bytes, host_bytes, rows] : tables) {
    lines.push_back(
        {table.name,
         table.keys ? absl::StrCat(rows, "/", table.keys->capacity) : absl::StrCat(table.rows),
         absl::StrCat(table.dim), NameOf(table.dtype), NameOf(table.optimizer.kind),
         NameOf(table.sharding), StepText(steps),
         BytesText(memory_bytes) +
             (host_bytes > 0 ? " + " + BytesText(host_bytes) + " host" : "")});
  }
  PrintColumns(lines);
  return absl::OkStatus();
}

absl::Status PrintCheckpoints(const Fleet& fleet) {
  ES_ASSIGN_OR_RETURN(const std::vector<Checkpoint> checkpoints, fleet.Checkpoints());
  std::vector<Line> lines = {{"NAME", "TIME", "SHARDS", "TABLES", "INCREMENTS", "SIZE"}};
  for (const Checkpoint& saved : checkpoints) {
    if (!saved.damage.empty()) {
      lines.push_back({saved.name, "damaged: " + saved.damage});
      continue;
    }
    lines.push_back({saved.name, TimeText(saved.time), absl::StrCat(saved.shard_count),
                     absl::StrCat(saved.steps.size()), absl::StrCat(saved.increments),
                     BytesText(saved.bytes)});
  }
  PrintColumns(lines);
  return absl::OkStatus();
}

}  // namespace embedshard::cli
