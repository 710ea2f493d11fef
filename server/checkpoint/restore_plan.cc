#include "server/checkpoint/restore_plan.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "server/store/file_system.h"
#include "table/checks.h"
#include "table/planner.h"
#include "wire/room_codec.h"
#include "wire/stored/manifest.h"
#include "wire/table_codec.h"

namespace embedshard::server {
namespace {

absl::StatusOr<PlacedTable> AsSaved(const v1::SavedTable& saved, int32_t shard_count) {
  PlacedTable table;
  ES_ASSIGN_OR_RETURN(table.definition, wire::Decode(saved.definition()));
  ES_ASSIGN_OR_RETURN(table.layout, wire::Decode(saved.layout(), table.definition,
                                                 std::clamp(shard_count, 1, kMostPartitions)));
  return table;
}

// So that handles to the fleet's table of that name stay good.
void TakeAfter(const v1::TableInfo& current, PlacedTable& table, uint64_t& instance) {
  if (current.definition().name() != table.definition.name || current.instance() == 0) return;
  const absl::StatusOr<TableDefinition> now = wire::Decode(current.definition());
  if (!now.ok()) return;
  TableDefinition placed = table.definition;
  placed.sharding = now->sharding;
  placed.gpu_budget_bytes = now->gpu_budget_bytes;
  if (placed != *now) return;
  if (placed.sharding != table.definition.sharding) table.layout.reason.clear();
  table.definition = placed;
  instance = current.instance();
}

SharedTable Hold(const Namespace& space, const TableDefinition& definition, uint64_t instance,
                 TableLayout layout, const Shard& shard) {
  return HeldTable::Make(space, definition, instance, std::move(layout), shard.id(),
                         !shard.backend().is_host());
}

}  // namespace

absl::Status KeepNamedTables(const v1::VerifyRequest& request, v1::Manifest& manifest) {
  if (request.tables().empty()) return absl::OkStatus();
  const v1::CheckpointInfo all = InfoOf(manifest);
  for (const std::string& name : request.tables()) {
    if (all.steps().contains(name)) continue;
    return InTable(name, absl::NotFoundError(
                             absl::StrCat("checkpoint '", manifest.name(), "' does not have it")));
  }
  const std::set<std::string> named(request.tables().begin(), request.tables().end());
  auto& tables = *manifest.mutable_tables();
  const auto unwanted = [&](const v1::SavedTable& table) {
    return !named.contains(table.definition().name());
  };
  tables.erase(std::remove_if(tables.begin(), tables.end(), unwanted), tables.end());
  return absl::OkStatus();
}

absl::StatusOr<std::vector<SharedTable>> PlanTables(const v1::Manifest& manifest,
                                                    const v1::VerifyRequest& request,
                                                    const Shard& shard) {
  std::vector<Room> rooms;
  for (const v1::Room& room : request.rooms()) rooms.push_back(wire::RoomOf(room, room.on_gpu()));
  const bool plans = !rooms.empty();
  if (plans && std::ssize(rooms) != shard.id().count) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "got %d rooms, want one for each of %d shards", rooms.size(), shard.id().count));
  }
  rooms.resize(shard.id().count);
  std::vector<PlacedTable> saved;
  std::vector<uint64_t> instances;
  std::set<std::string> names;  // All go into one namespace, whichever their entries name.
  for (const v1::SavedTable& entry : manifest.tables()) {
    if (const std::string& name = entry.definition().name(); !names.insert(name).second) {
      return InTable(name, absl::DataLossError("the checkpoint has it twice"));
    }
    ES_ASSIGN_OR_RETURN(saved.emplace_back(), AsSaved(entry, manifest.shard_count()));
    instances.push_back(entry.instance());
    for (const v1::TableInfo& info : request.current())
      TakeAfter(info, saved.back(), instances.back());
    if (!plans) saved.back().layout.reason.clear();
  }
  std::vector<SharedTable> tables;
  for (TableLayout& layout : PlanRestore(saved, manifest.shard_count(), rooms)) {
    const size_t i = tables.size();
    tables.push_back(
        Hold(request.space(), saved[i].definition, instances[i], std::move(layout), shard));
  }
  return tables;
}

absl::StatusOr<std::vector<SharedTable>> TablesAsSaved(const v1::Manifest& manifest,
                                                       const Shard& shard) {
  std::vector<SharedTable> tables;
  for (const v1::SavedTable& entry : manifest.tables()) {
    ES_ASSIGN_OR_RETURN(PlacedTable table, AsSaved(entry, manifest.shard_count()));
    tables.push_back(
        Hold(entry.space(), table.definition, entry.instance(), std::move(table.layout), shard));
  }
  return tables;
}

uint64_t DigestOf(const std::vector<SharedTable>& tables) {
  std::string text;
  for (const SharedTable& table : tables) text += absl::StrJoin(table->layout.owners, ",") + ";";
  return Checksum(text);
}

}  // namespace embedshard::server
