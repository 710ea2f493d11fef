// The members of Slots that make sure of room for rows that are yet to come.
#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/engine/slots.h"
#include "table/checks.h"

namespace embedshard::server {
namespace {

// Many lookups are never followed by an update. So a table grows for their promises only by a few
// calls' worth of rows, or by a share of those that it has.
constexpr int64_t kPromisedCalls = 4;
constexpr int64_t kRowsPerPromisedRow = 8;

// RESOURCE_EXHAUSTED unless a table that refuses can take `wanted` more rows.
absl::Status CheckCapacity(TablePartition& table, int64_t wanted) {
  const int64_t taken = table.storage().keys->live() + table.counters().reserved;
  if (wanted == 0 || taken + wanted <= table.local_rows()) return absl::OkStatus();
  return InTable(table.name(),
                 absl::ResourceExhaustedError(absl::StrFormat(
                     "it is full: %d new ids want rows on a shard that has used %d of its %d; "
                     "alter it to have a larger capacity, or to evict",
                     wanted, taken, table.local_rows())));
}

// True if a lookup may set so many slots aside. A cache never grows past its budget for that.
bool MayPromise(TablePartition& table, int64_t keys, int64_t cache_slots) {
  const TablePartition::Counters& counters = table.counters();
  const Storage& storage = table.storage();
  if (cache_slots > 0 &&
      counters.promised_cache_slots + cache_slots > storage.cache->directory.slots()) {
    return false;
  }
  return keys == 0 ||
         counters.promised_keys + keys <=
             std::max({storage.keys->spare(), kPromisedCalls * counters.most_distinct_ids,
                       storage.keys->live() / kRowsPerPromisedRow});
}

// A cache that has as many slots as a call has rows can always evict its way to serving it.
absl::Status FitCache(TablePartition& table, int64_t rows, Growth& room) {
  if (!table.cached()) return absl::OkStatus();
  Directory& directory = table.storage().cache->directory;
  return room.Make(table, directory, rows - directory.live(), 0);
}

}  // namespace

absl::StatusOr<std::shared_ptr<void>> Slots::Reserve() {
  struct Reservation {
    ~Reservation() {
      for (const auto& [table, rows] : claims) table->counters().reserved -= rows;
    }
    std::vector<std::pair<std::shared_ptr<TablePartition>, int64_t>> claims;
  };
  std::vector<const Mapped*> growing;
  for (const Mapped& mapped : mapped_) {
    if (mapped.member->table->definition().may_refuse() && mapped.keys.missing_count > 0) {
      growing.push_back(&mapped);
    }
  }
  if (growing.empty()) return nullptr;

  ES_ASSIGN_OR_RETURN(const auto counters, work_.NewCounters(growing.size()));
  std::vector<kernels::Operation> counts;
  for (const Mapped* mapped : growing) {
    counts.emplace_back(kernels::CountAdmitted{mapped->keys.missing, mapped->keys.missing_count,
                                               mapped->admission(of_update()),
                                               counters.on_device + counts.size()});
  }
  ES_RETURN_IF_ERROR(work_.backend().Run(counts));
  ES_RETURN_IF_ERROR(work_.Read(counters));

  auto reservation = std::make_shared<Reservation>();
  for (size_t i = 0; i < growing.size(); ++i) {
    const std::shared_ptr<TablePartition>& table = growing[i]->member->table;
    const int64_t wanted = counters.values[i];
    ES_RETURN_IF_ERROR(CheckCapacity(*table, wanted));
    table->counters().reserved += wanted;
    reservation->claims.emplace_back(table, wanted);
  }
  return reservation;
}

absl::StatusOr<bool> Slots::PromiseRoom(std::vector<std::shared_ptr<Promise>>& promises) {
  if (mapped_.empty() || mapped_[0].member->table->alone()) return true;
  const bool lookup = purpose_ == Purpose::kLookup;
  Growth room = NewGrowth(/*urgent=*/false);
  for (const Mapped& mapped : mapped_) {
    const std::shared_ptr<TablePartition>& table = mapped.member->table;
    if (lookup && table->definition().may_refuse()) continue;  // Its update will be staged.
    const int64_t keys = mapped.keys.missing_count;
    // Updates use a cache one after another, but several ranks' lookups make one update.
    const int64_t cache_slots = lookup && table->cached() ? mapped.rows().size() : 0;
    if (lookup && !MayPromise(*table, keys, cache_slots)) return false;

    Storage& storage = table->storage();
    const int64_t spare = table->counters().promised_keys + keys;
    for (std::optional<Directory>* directory : {&storage.keys, &storage.candidates}) {
      if (keys > 0 && *directory) ES_RETURN_IF_ERROR(room.Make(*table, **directory, spare, spare));
    }
    ES_RETURN_IF_ERROR(FitCache(*table, mapped.rows().size(), room));
    if (keys + cache_slots > 0)
      promises.push_back(std::make_shared<Promise>(table, keys, cache_slots));
  }
  return true;
}

absl::StatusOr<int64_t> Slots::MakeRoomToWrite(int64_t earlier) {
  if (mapped_.empty()) return 0;
  const Mapped& mapped = mapped_[0];
  TablePartition& table = *mapped.member->table;
  const int64_t missing = mapped.keys.missing_count;
  Growth room = NewGrowth(/*urgent=*/false);
  if (int64_t spare = earlier + missing; table.keyed() && spare > 0) {
    Directory& keys = *mapped.keys.directory;
    if (table.definition().may_refuse()) {
      ES_RETURN_IF_ERROR(CheckCapacity(table, spare));
    } else if (keys.live() + spare > keys.limit()) {
      // The earlier ids evict rows, and those may be of these ids.
      spare = std::max<int64_t>(keys.limit() - keys.live(), 0) +
              std::min(mapped.keys.ids.size(), spare);
    }
    ES_RETURN_IF_ERROR(room.Make(table, keys, spare + mapped.keys.kept_free, missing));
  }
  ES_RETURN_IF_ERROR(FitCache(table, mapped.rows().size(), room));
  return missing;
}

}  // namespace embedshard::server
