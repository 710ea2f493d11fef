#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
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

void AppendShardJson(std::string* json, const ShardStatus& shard) {
  const auto& [address, info] = shard;
  absl::StrAppendFormat(json, R"({"address":%s,"state":%s,)", JsonString(address),
                        JsonString(StateOf(info)));
  if (!info.ok()) {
    absl::StrAppendFormat(json, R"("error":%s})", JsonString(std::string(info.status().message())));
    return;
  }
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
  if (json) {
    absl::PrintF("{\"healthy\":%s,\"error\":%s,\"shards\":[%s]}\n", status.ok() ? "true" : "false",
                 status.ok() ? "null" : JsonString(std::string(status.message())),
                 absl::StrJoin(shards, ",", AppendShardJson));
  } else if (probed.ok()) {
    PrintShardLines(shards);
  }
  return status;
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
