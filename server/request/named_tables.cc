#include "server/request/named_tables.h"

#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "table/checks.h"

namespace embedshard::server {
namespace {

// A shard that has none refuses any ids later, and says whose they are.
absl::StatusOr<int> PlaceOf(const HeldTable& table, int32_t partition, const Shard& shard) {
  if (const int place = table.PlaceOf(partition); place >= 0) return place;
  if (partition < 0 || partition >= table.layout.partitions()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("partition is %d, want 0 to %d", partition, table.layout.partitions() - 1));
  }
  if (!table.first()->has_rows()) return 0;
  return absl::InvalidArgumentError(absl::StrFormat("partition %d is on shard %d; this is shard %d",
                                                    partition, table.layout.owners[partition],
                                                    shard.id().index));
}

}  // namespace

absl::Status NeedsUpgrade(const std::string& table) {
  return InTable(table, absl::FailedPreconditionError(
                            "the planner or a resize has given it a layout that this client cannot "
                            "follow; upgrade the client"));
}

absl::StatusOr<SharedTable> FindTable(const v1::TableRef& ref, const Shard& shard, IdForm form) {
  ES_ASSIGN_OR_RETURN(SharedTable table, shard.FindHeld(ref.name(), ref.instance(), ref.space(),
                                                        ref.arriving() && form == IdForm::kRows));
  if (ref.partitions() == 0 && !table->fixed) return NeedsUpgrade(ref.name());
  if (ref.partitions() == 0 || ref.partitions() == table->layout.partitions()) return table;
  return InTable(ref.name(), absl::FailedPreconditionError(absl::StrFormat(
                                 "it has %d partitions, not %d; connect again, or refresh",
                                 table->layout.partitions(), ref.partitions())));
}

absl::StatusOr<std::shared_ptr<TablePartition>> FindPartition(const v1::TableRef& ref,
                                                              const Shard& shard, IdForm form) {
  ES_ASSIGN_OR_RETURN(const SharedTable table, FindTable(ref, shard, form));
  if (ref.partitions() == 0) return table->first();
  const absl::StatusOr<int> place = PlaceOf(*table, ref.partition(), shard);
  ES_RETURN_IF_ERROR(InTable(ref.name(), place.status()));
  return table->partitions[*place];
}

v1::TableRef RefOf(const TablePartition& table) {
  v1::TableRef ref;
  ref.set_name(table.name());
  ref.set_instance(table.instance());
  ref.set_partitions(table.placement().partitions);
  ref.set_partition(table.partition());
  ref.set_arriving(table.arriving());
  ref.set_space(table.space());
  return ref;
}

absl::Status NamedTables::Add(const v1::TableRef& ref) {
  ES_ASSIGN_OR_RETURN(SharedTable table, FindTable(ref, shard_));
  const auto first = static_cast<int32_t>(op_.tables.size());
  op_.tables.insert(op_.tables.end(), table->partitions.begin(), table->partitions.end());
  named_.push_back({std::move(table), first, ref.partitions() != 0});
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int32_t>> NamedTables::Resolve(
    const google::protobuf::RepeatedPtrField<v1::Feature>& features) const {
  absl::flat_hash_set<const HeldTable*> seen;
  for (const Named& named : named_) {
    if (seen.insert(named.table.get()).second) continue;
    return InTable(named.table->first()->name(),
                   absl::InvalidArgumentError("it is in `tables` twice"));
  }
  std::vector<int32_t> places;
  for (const v1::Feature& feature : features) {
    if (feature.table() >= named_.size()) {
      return absl::InvalidArgumentError(
          absl::StrFormat("feature %d: table is %d, want an index below %d (the number of tables)",
                          places.size(), feature.table(), named_.size()));
    }
    const auto& [table, first, knows_layout] = named_[feature.table()];
    const absl::StatusOr<int> place =
        knows_layout ? PlaceOf(*table, feature.partition(), shard_) : 0;
    ES_RETURN_IF_ERROR(InFeature(table->first()->name(), places.size(), place.status()));
    places.push_back(first + *place);
  }
  return places;
}

}  // namespace embedshard::server
