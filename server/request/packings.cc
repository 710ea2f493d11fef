#include "server/request/packings.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/request/validator.h"
#include "table/checks.h"
#include "wire/limits.h"

namespace embedshard::server {
namespace {

// Over all packings. That is some tens of megabytes.
constexpr size_t kMostFeatures = size_t{4} * wire::kMaxFeatures;

absl::Status AddMember(const v1::Packing::Member& message, Packing& packing) {
  if (message.table() >= packing.tables.size() || message.key() >= wire::kMaxFeatures) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "feature %d: table is %d and key is %d, want them below %d and %d", packing.features.size(),
        message.table(), message.key(), packing.tables.size(), wire::kMaxFeatures));
  }
  const TablePartition& table = *packing.tables[message.table()];
  const auto refuse = [&](const absl::Status& error) {
    return InFeature(table.name(), packing.features.size(), error);
  };
  const absl::StatusOr<Pooling> pooling = DecodePooling(message.pooling());
  ES_RETURN_IF_ERROR(refuse(pooling.status()));
  const int64_t dim = table.definition().dim;
  const bool pooled = *pooling != Pooling::kNone;
  if (packing.features.empty()) packing.pooled = pooled;
  if (pooled != packing.pooled || (!pooled && !packing.features.empty() && dim != packing.width)) {
    return refuse(absl::InvalidArgumentError(
        "a packing's features must all be pooled, or all be NONE and of one dim"));
  }
  packing.width = pooled ? packing.width + dim : dim;
  packing.all_sums &= *pooling == Pooling::kSum;
  const auto key = static_cast<int32_t>(message.key());
  packing.least_keys = std::max(packing.least_keys, key + 1);
  packing.features.push_back({static_cast<int32_t>(message.table()), key, *pooling, dim});
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Packing>> Decode(const v1::Packing& message,
                                                      const Shard& shard) {
  if (message.tables().empty() || message.features_size() < message.tables_size() ||
      message.features_size() > wire::kMaxFeatures) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the packing has %d tables and %d features, want 1 to %d features, and one for each table",
        message.tables_size(), message.features_size(), wire::kMaxFeatures));
  }
  auto packing = std::make_shared<Packing>(Packing{message, shard.drops()});
  packing->message.DiscardUnknownFields();
  absl::flat_hash_set<const TablePartition*> unused;
  for (const v1::TableRef& ref : message.tables()) {
    ES_ASSIGN_OR_RETURN(const SharedTable table, FindTable(ref, shard));
    if (table->partitions.size() > 1) {
      return InTable(ref.name(),
                     absl::FailedPreconditionError(
                         "the shard has several of its partitions, so it cannot be packed"));
    }
    packing->tables.push_back(table->first());
    if (!unused.insert(packing->tables.back().get()).second) {
      return InTable(ref.name(), absl::InvalidArgumentError("it is in `tables` twice"));
    }
  }
  absl::flat_hash_set<uint32_t> keys;
  for (const v1::Packing::Member& member : message.features()) {
    ES_RETURN_IF_ERROR(AddMember(member, *packing));
    unused.erase(packing->tables[member.table()].get());
    if (keys.insert(member.key()).second) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("two features have the key %d", member.key()));
  }
  if (unused.empty()) return packing;
  return InTable((*unused.begin())->name(), absl::InvalidArgumentError("it has no feature"));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Packing>> Packings::Get(const v1::PackedFeatures& message) {
  std::shared_ptr<const Packing> known;
  if (!message.has_definition()) {
    known = Find(message.packing());
    if (known == nullptr)
      return absl::OutOfRangeError("the packing is unknown; send its definition");
    if (known->drops == shard_.drops()) return known;
  }
  ES_ASSIGN_OR_RETURN(std::shared_ptr<const Packing> packing,
                      Decode(known ? known->message : message.definition(), shard_));
  if (message.packing() != 0) Keep(message.packing(), packing);
  return packing;
}

std::shared_ptr<const Packing> Packings::Find(uint64_t name) {
  const MutexLock lock(mutex_);
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return nullptr;
  entries_.splice(entries_.end(), entries_, found->second);
  return found->second->packing;
}

void Packings::Keep(uint64_t name, std::shared_ptr<const Packing> packing) {
  const MutexLock lock(mutex_);
  if (const auto found = by_name_.find(name); found != by_name_.end()) Remove(found->second);
  features_ += packing->features.size();
  while (features_ > kMostFeatures) Remove(entries_.begin());
  by_name_[name] = entries_.insert(entries_.end(), {name, std::move(packing)});
}

void Packings::Remove(Entries::iterator entry) {
  features_ -= entry->packing->features.size();
  by_name_.erase(entry->name);
  entries_.erase(entry);
}

}  // namespace embedshard::server
