#include "client/admin/census.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "embedshard/v1/shard.pb.h"
#include "table/namespace.h"
#include "wire/room_codec.h"
#include "wire/table_codec.h"

namespace embedshard::client {
namespace {

absl::Status AddTable(const v1::TableInfo& info, int shards, Census& census) {
  PlacedTable& table = census.tables.emplace_back();
  ES_ASSIGN_OR_RETURN(table.definition, wire::Decode(info.definition()));
  ES_ASSIGN_OR_RETURN(table.layout, wire::Decode(info.layout(), table.definition, shards));
  table.traffic.resize(table.layout.partitions());
  census.instances.push_back(info.instance());
  census.spaces.push_back(info.space());
  std::vector<PartitionStatus>& partitions = census.partitions.emplace_back();
  for (const int32_t shard : table.layout.owners) partitions.push_back({shard});
  return absl::OkStatus();
}

void AddPartitions(const v1::TableInfo& info, int shard, PlacedTable& table,
                   std::vector<PartitionStatus>& partitions) {
  for (const v1::PartitionInfo& own : info.partitions()) {
    if (own.partition() < 0 || own.partition() >= table.layout.partitions()) continue;
    const Traffic& traffic =
        table.traffic[own.partition()] = {own.ids_per_second(), own.rows_per_second()};
    partitions[own.partition()] = {shard, own.rows(), own.memory_bytes() + own.host_memory_bytes(),
                                   traffic.BytesOf(table.definition)};
    table.rows += own.rows();
  }
}

}  // namespace

absl::StatusOr<Census> TakeCensus(const Session& session, bool only_layouts) {
  const auto request = session.NewRequest<v1::ListTablesRequest>();
  Requests requests(session.shard_count(), only_layouts ? nullptr : &request);
  requests[0] = &request;
  const auto lists = session.Call<v1::ListTablesResponse>("Shard/ListTables", requests);
  ES_RETURN_IF_ERROR(FirstError(lists));
  Census census;
  for (const v1::TableInfo& info : lists[0]->tables()) {
    ES_RETURN_IF_ERROR(AddTable(info, session.shard_count(), census));
  }
  for (int shard = 0; !only_layouts && shard < session.shard_count(); ++shard) {
    const auto& infos = lists[shard]->tables();
    if (!std::ranges::equal(infos, census.instances, {}, &v1::TableInfo::instance)) {
      return absl::AbortedError(absl::StrCat(
          session.transport().label(shard),
          " does not have the tables that shard 0 has; `embedshard status` says more"));
    }
    for (int i = 0; i < infos.size(); ++i) {
      AddPartitions(infos[i], shard, census.tables[i], census.partitions[i]);
    }
  }
  return census;
}

std::vector<Room> RoomsOf(const Infos& infos) {
  std::vector<Room> rooms;
  for (const v1::ShardInfo& info : infos) {
    Room& room = rooms.emplace_back(wire::RoomOf(info, info.device() != "cpu"));
    for (const v1::NamespaceInfo& other : info.namespaces()) {
      if (Covers(info.space(), other.space())) continue;
      room.total = room.total - Bytes{other.table_bytes(), other.host_table_bytes()};
    }
  }
  return rooms;
}

absl::StatusOr<Infos> AskInfos(Transport& transport, const FleetOptions& options) {
  Infos infos;
  for (const ShardStatus& shard :
       AskShards(transport, options.timeout, options.retry_timeout, &infos)) {
    ES_RETURN_IF_ERROR(shard.info.status());
  }
  return infos;
}

}  // namespace embedshard::client
