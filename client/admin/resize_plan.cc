#include "client/admin/resize_plan.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "client/admin/audit.h"
#include "client/admin/census.h"
#include "client/transport/addresses.h"
#include "table/balancer.h"
#include "table/checks.h"
#include "table/namespace.h"
#include "wire/table_codec.h"

namespace embedshard::client {
namespace {

constexpr int64_t kChunkBytes = int64_t{16} << 20;
constexpr int64_t kLeastChunkBytes = int64_t{64} << 10;

absl::StatusOr<std::vector<std::string>> WantedAddresses(const Session& session,
                                                         const ResizeOptions& options) {
  if (options.shards < 0 || options.shards > kMostPartitions) {
    return absl::InvalidArgumentError(
        absl::StrFormat("got %d shards, want 1 to %d", options.shards, kMostPartitions));
  }
  const bool tls = !session.options().credentials.tls_ca_file.empty();
  const std::string list =
      options.addresses.empty() ? AddressesIn(session.options()) : options.addresses;
  const int count = options.shards != 0 ? options.shards : session.shard_count();
  if (IsAddressPattern(list) && (!options.addresses.empty() || count > session.shard_count())) {
    return ExpandAddressPattern(list, count, session.transport().copies(0), tls);
  }
  std::vector<std::string> addresses;
  if (options.addresses.empty()) {
    for (int i = 0; i < session.shard_count(); ++i)
      addresses.push_back(session.transport().address(i));
    if (count <= session.shard_count()) addresses.resize(count);
  } else {
    ES_ASSIGN_OR_RETURN(addresses, ParseAddresses(list, tls));
  }
  if (options.shards == 0 || options.shards == std::ssize(addresses)) return addresses;
  return absl::InvalidArgumentError(absl::StrFormat(
      "got %d addresses for %d shards; give the address of each, or a pattern with {i}",
      addresses.size(), options.shards));
}

// `own` is what the fleet's shards say.
absl::Status CheckNewcomer(const std::string& address, const v1::ShardInfo& info, int count,
                           const Infos& own) {
  const int index = info.shard_index();
  const auto refuse = [&](const std::string& why) {
    return absl::InvalidArgumentError(absl::StrCat(address, " ", why));
  };
  if (!info.has_membership()) return refuse("is of release 0.1.0; upgrade it");
  if (index >= count) {
    return refuse(absl::StrFormat(
        "is shard %d, and a fleet of %d has shards 0 to %d; the last ones are those that leave",
        index, count, count - 1));
  }
  if (index < std::ssize(own)) {
    if (info.fleet() == own[index].fleet() && info.epoch() == own[index].epoch())
      return absl::OkStatus();
    return refuse(
        absl::StrFormat("is not the fleet's shard %d; a shard that stays keeps its server, and new "
                        "ones take the next indices",
                        index));
  }
  // One that is joining lists the tables that are on their way. It checks again when it is asked.
  const bool unused = info.fleet() == 0 && (info.tables() == 0 || info.resizing());
  if (unused || info.fleet() == own[0].fleet()) return absl::OkStatus();
  return refuse("is a shard of another fleet");
}

// Puts the addresses in the order of their shards, and returns what each says.
absl::StatusOr<Infos> MeetNewFleet(std::vector<std::string>& addresses, const Infos& own,
                                   const FleetOptions& options) {
  ES_ASSIGN_OR_RETURN(const auto transport, Transport::Open(addresses, options));
  Infos said;
  const std::vector<ShardStatus> shards =
      AskShards(*transport, options.connect_timeout, options.connect_timeout, &said);
  const auto count = static_cast<int>(addresses.size());
  Infos infos(count);
  for (int i = 0; i < count; ++i) {
    ES_RETURN_IF_ERROR(CheckAnswered(shards[i], options));
    ES_RETURN_IF_ERROR(CheckNewcomer(shards[i].address, said[i], count, own));
    const int index = said[i].shard_index();
    if (infos[index].has_membership()) {
      return absl::InvalidArgumentError(
          absl::StrFormat("the addresses name shard %d twice: %s and %s", index, addresses[index],
                          shards[i].address));
    }
    infos[index] = said[i];
    addresses[index] = shards[i].address;
  }
  return infos;
}

v1::Membership NextMembership(const v1::Membership& now, const std::vector<std::string>& addresses,
                              const Infos& infos) {
  v1::Membership next;
  next.set_version(now.version() + 1);
  next.set_shard_count(static_cast<int32_t>(addresses.size()));
  next.set_resize(NewRandomName());
  std::set<int32_t> counts(now.started_counts().begin(), now.started_counts().end());
  for (int shard = 0; shard < next.shard_count(); ++shard) {
    v1::Membership::Member& member = *next.add_members();
    member.set_address(addresses[shard]);
    const int64_t since = shard < now.members_size() ? now.members(shard).since() : 1;
    member.set_since(shard < now.shard_count() ? since : next.version());
    counts.insert(infos[shard].started_count());
  }
  next.mutable_started_counts()->Add(counts.begin(), counts.end());
  return next;
}

std::string ReasonOf(const TableDefinition& table, const TableLayout& layout) {
  if (!layout.reason.empty()) return layout.reason;
  return absl::StrCat("as sharding '", NameOf(table.sharding), "' places it");
}

// Adds a table as it is to be. A split is taken to be even.
void AddToResult(const PlacedTable& table, std::vector<PartitionStatus> partitions,
                 const TableLayout& layout, Resized& result) {
  const int32_t count = layout.partitions();
  if (count != std::ssize(partitions)) {
    PartitionStatus all;
    for (const PartitionStatus& own : partitions) {
      all = {0, all.rows + own.rows, all.bytes + own.bytes, all.traffic + own.traffic};
    }
    partitions.assign(count, {-1, all.rows / count, all.bytes / count, all.traffic / count});
  }
  for (int32_t i = 0; i < count; ++i) {
    if (std::exchange(partitions[i].shard, layout.owners[i]) != layout.owners[i]) {
      result.moved_bytes += partitions[i].bytes;
    }
  }
  result.tables.push_back(
      {table.definition.name, std::move(partitions), ReasonOf(table.definition, layout)});
}

// As CheckHoldsAllUpdates, for the restores of every namespace.
absl::Status CheckRestoresAgree(const Infos& infos) {
  const auto restores_of = [](const v1::ShardInfo& info) {
    std::map<std::string, uint64_t> epochs;
    for (const v1::NamespaceInfo& own : info.namespaces()) {
      if (own.restored()) epochs[own.space()] = own.epoch();
    }
    return epochs;
  };
  for (const v1::ShardInfo& info : infos) {
    if (restores_of(info) == restores_of(infos[0]) || info.paused() || infos[0].paused()) continue;
    return absl::DataLossError(
        absl::StrFormat("shards 0 and %d do not hold rows from the same restores; run `embedshard "
                        "status` in each namespace",
                        info.shard_index()));
  }
  return absl::OkStatus();
}

// Without its tables. `own` is what the shards say now, and `next` what those at `addresses` do.
absl::StatusOr<PlannedResize> BeginPlan(const Session& session, std::vector<std::string> addresses,
                                        const Infos& own, const Infos& next) {
  PlannedResize planned{.result = {addresses}, .changes = addresses.size() != own.size()};
  v1::ResizePlan& plan = planned.plan;
  *plan.mutable_next() = NextMembership(own[0].membership(), addresses, next);
  plan.mutable_next()->set_resizes(own[0].membership().resizes() +
                                   (own[0].space() == kEveryNamespace ? 1 : 0));
  plan.set_shard_count(session.shard_count());
  plan.set_fleet(own[0].fleet());
  plan.set_epoch(own[0].epoch());
  int64_t chunk = std::min(kChunkBytes, session.max_message_bytes() / 2);
  for (const v1::ShardInfo& info : next) chunk = std::min(chunk, info.max_message_bytes() / 2);
  plan.set_chunk_bytes(std::max(chunk, kLeastChunkBytes));

  for (int i = std::ssize(addresses); i < session.shard_count(); ++i)
    addresses.push_back(session.transport().address(i));
  ES_ASSIGN_OR_RETURN(planned.everyone, Transport::Open(addresses, session.options()));
  std::vector<int> indices(addresses.size());
  std::iota(indices.begin(), indices.end(), 0);
  planned.everyone->Reorder(indices);
  return planned;
}

v1::ResizePlan::Table& AddToPlan(const Census& census, size_t place, const TableLayout& layout,
                                 v1::ResizePlan& plan) {
  v1::ResizePlan::Table& next = *plan.add_tables();
  *next.mutable_definition() = wire::Encode(census.tables[place].definition);
  next.set_instance(census.instances[place]);
  next.set_space(census.spaces[place]);
  *next.mutable_layout() = wire::Encode(layout);
  return next;
}

}  // namespace

absl::Status CheckCanBeResized(const Session& session) {
  if (session.version() != 0) return session.CheckWhole();
  return absl::FailedPreconditionError(
      "a shard is of release 0.1.0, which has no layouts and cannot alter a table; upgrade it");
}

absl::StatusOr<PlannedResize> PlanAlter(Session& session, const TableState& table,
                                        const Alteration& change) {
  ES_RETURN_IF_ERROR(session.Refresh(/*restores=*/false));
  ES_RETURN_IF_ERROR(CheckCanBeResized(session));
  ES_ASSIGN_OR_RETURN(const Infos own, AskInfos(session.transport(), session.options()));
  ES_ASSIGN_OR_RETURN(const Census census, TakeCensus(session));

  std::vector<std::string> addresses;
  addresses.reserve(session.shard_count());
  for (int i = 0; i < session.shard_count(); ++i)
    addresses.push_back(session.transport().address(i));
  ES_ASSIGN_OR_RETURN(PlannedResize planned, BeginPlan(session, addresses, own, own));

  const std::string& name = table.definition().name;
  bool found = false;
  for (size_t i = 0; i < census.tables.size(); ++i) {
    const TableDefinition& now = census.tables[i].definition;
    v1::ResizePlan::Table& next = AddToPlan(census, i, census.tables[i].layout, planned.plan);
    if (now.name != name || census.instances[i] != table.instance) continue;
    ES_ASSIGN_OR_RETURN(const TableDefinition altered, Altered(now, change));
    *next.mutable_definition() = wire::Encode(altered);
    next.set_alter(true);
    if (change.step) next.set_step(*change.step);
    planned.changes = altered != now || change.step;
    found = true;
  }
  if (!found) return InTable(name, absl::NotFoundError("it has been dropped"));
  return planned;
}

absl::StatusOr<PlannedResize> PlanResize(Session& session, const ResizeOptions& options) {
  ES_RETURN_IF_ERROR(session.Refresh(/*restores=*/false));
  ES_RETURN_IF_ERROR(CheckCanBeResized(session));
  ES_ASSIGN_OR_RETURN(std::vector<std::string> addresses, WantedAddresses(session, options));
  ES_ASSIGN_OR_RETURN(const Infos own, AskInfos(session.transport(), session.options()));
  const absl::StatusOr<Infos> infos = MeetNewFleet(addresses, own, session.options());
  if (session.transport().LookForResize()) return Outdated();
  ES_RETURN_IF_ERROR(infos.status());
  ES_RETURN_IF_ERROR(CheckRestoresAgree(own));
  ES_ASSIGN_OR_RETURN(PlannedResize planned, BeginPlan(session, addresses, own, *infos));
  ES_RETURN_IF_ERROR(CheckOneDirectory(*planned.everyone, session.options()));

  ES_ASSIGN_OR_RETURN(const Census census, TakeCensus(session));
  // A resize that is run again must not undo what the traffic before it has asked for.
  const bool even_out = planned.changes || own[0].membership().resizes() == 0;
  ES_ASSIGN_OR_RETURN(const std::vector<TableLayout> layouts,
                      embedshard::PlanResize(census.tables, RoomsOf(*infos), even_out));
  for (size_t i = 0; i < layouts.size(); ++i) {
    const PlacedTable& table = census.tables[i];
    AddToPlan(census, i, layouts[i], planned.plan);
    planned.changes |= layouts[i].owners != table.layout.owners;
    AddToResult(table, census.partitions[i], layouts[i], planned.result);
    planned.result.tables.back().name.insert(0, census.spaces[i] + "/");
  }
  return planned;
}

absl::StatusOr<std::vector<TablePlacement>> DescribeLayout(const Session& session) {
  ES_RETURN_IF_ERROR(session.CatchUp());
  ES_RETURN_IF_ERROR(CheckCanBeResized(session));
  ES_ASSIGN_OR_RETURN(const Census census, TakeCensus(session));
  std::vector<TablePlacement> tables;
  for (const PlacedTable& table : census.tables) {
    tables.push_back({table.definition.name, census.partitions[tables.size()],
                      ReasonOf(table.definition, table.layout)});
  }
  return tables;
}

}  // namespace embedshard::client
