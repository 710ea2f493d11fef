#include "server/storage/eviction.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "base/status_macros.h"
#include "server/storage/fatal.h"
#include "server/storage/outflow.h"
#include "server/storage/row_traffic.h"
#include "server/storage/selection.h"
#include "server/storage/shortlisting.h"

namespace embedshard::server {
namespace {

// A shortlist pays for its filling if it spares this many searches. One for expiry reads the slots
// only once, and costs a GPU very little.
constexpr int64_t kEvictionsWorthAList = 2;
constexpr int64_t kExpiriesWorthAListOnCpu = 8;
constexpr int64_t kExpiriesWorthAListOnGpu = 32;
// An eviction of more than this share of a list searches the directory.
constexpr int64_t kEntriesPerEviction = 8;

struct Removal {
  TablePartition* table;
  Directory* directory;
  kernels::ReleaseSlots release;
  int64_t count = 0;  // How many to evict by rank, and afterwards how many have gone.
  int64_t used = 0;   // Afterwards, if the release lists them.
};

absl::Status Release(std::span<Removal> removals, wire::Work& work) {
  if (removals.empty()) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(const auto counters, work.NewCounters(2 * removals.size()));
  std::vector<kernels::Operation> releases;
  for (size_t i = 0; i < removals.size(); ++i) {
    kernels::ReleaseSlots& release = removals[i].release;
    release.directory = removals[i].directory->view();
    release.released = counters.on_device + 2 * i;
    if (release.used_slots != nullptr) release.used_count = release.released + 1;
    releases.emplace_back(release);
  }
  ES_RETURN_IF_ERROR(work.backend().Run(releases));
  ES_RETURN_IF_ERROR(Fatal(work.Read(counters)));
  for (size_t i = 0; i < removals.size(); ++i) {
    removals[i].count = counters.values[2 * i];
    removals[i].used = counters.values[2 * i + 1];
    removals[i].directory->Released(removals[i].count);
  }
  return absl::OkStatus();
}

// Frees exactly the `count` lowest ranks of each.
absl::Status ReleaseLowest(std::span<Removal> removals, wire::Work& work) {
  std::vector<Selection> selections;
  for (Removal& removal : removals) {
    removal.release.ranked = true;
    selections.push_back({.directory = removal.directory->view(),
                          .ranking = removal.release.ranking,
                          .wanted = removal.count,
                          .last = &removal.release.last});
  }
  ES_RETURN_IF_ERROR(Select(selections, work));
  return Release(removals, work);
}

// A keyed table's rows, or its counts of sightings.
struct KeyDirectory {
  bool of_rows() const { return directory == &*table->storage().keys; }
  int64_t now() const { return table->counters().step; }
  int64_t time_to_live() const { return table->definition().keys->time_to_live; }
  bool may_expire() const { return time_to_live() != 0 && directory->live() > 0; }
  int64_t excess() const {
    return of_rows() && table->definition().may_refuse() ? 0
                                                         : directory->live() - directory->limit();
  }
  bool by_frequency() const {
    return of_rows() && table->definition().keys->when_full == WhenFull::kEvictLeastFrequent;
  }
  ListAt list(bool by_frequency) const {
    return {directory, &directory->shortlist(by_frequency), now()};
  }

  TablePartition* table;
  Directory* directory;
};

absl::Status Expire(std::span<const KeyDirectory> all, wire::Work& work) {
  std::vector<Taking> takings;
  for (const KeyDirectory& keys : all) {
    if (!keys.may_expire()) continue;
    const int64_t due = keys.now() - keys.time_to_live();  // Slots last used by this step go.
    const ListAt at = keys.list(/*by_frequency=*/false);
    if (at.list->ready() && at.list->Covers(due)) {
      at.list->NoteServed();
      takings.push_back({.from = at, .latest = due});
    } else if (at.list->ready()) {
      at.list->Retire(work.backend().is_host() ? kExpiriesWorthAListOnCpu
                                               : kExpiriesWorthAListOnGpu);
    }
  }
  ES_RETURN_IF_ERROR(TakeFromShortlists(takings, work));

  std::vector<Removal> searches;
  std::vector<ListAt> unlisted;
  for (const KeyDirectory& keys : all) {
    const ListAt at = keys.list(/*by_frequency=*/false);
    if (!keys.may_expire() || at.list->ready()) continue;
    searches.push_back({keys.table,
                        keys.directory,
                        {.ranking = RankingAt(keys.now(), false),
                         .age = static_cast<uint32_t>(keys.time_to_live())}});
    if (at.list->WorthFilling()) unlisted.push_back(at);
  }
  ES_RETURN_IF_ERROR(Release(searches, work));
  std::erase_if(unlisted, [](const ListAt& at) { return at.directory->live() == 0; });
  return FillShortlists(unlisted, work);
}

// Evicts what the lists have, filling them first where that pays.
absl::Status EvictListed(std::span<const KeyDirectory> all, wire::Work& work) {
  std::vector<Taking> takings;
  std::vector<ListAt> unlisted;
  for (const KeyDirectory& keys : all) {
    const int64_t most = ShortlistLength(*keys.directory, work.backend()) / kEntriesPerEviction;
    if (keys.excess() <= 0 || keys.excess() > most) continue;
    const ListAt at = keys.list(keys.by_frequency());
    if (at.list->WorthFilling()) unlisted.push_back(at);
    takings.push_back({.from = at, .wanted = keys.excess()});
  }
  ES_RETURN_IF_ERROR(FillShortlists(unlisted, work));
  std::erase_if(takings, [](const Taking& taking) { return !taking.from.list->ready(); });
  ES_RETURN_IF_ERROR(TakeFromShortlists(takings, work));
  for (const Taking& taking : takings) {
    if (taking.from.directory->live() > taking.from.directory->limit()) {
      taking.from.list->Retire(kEvictionsWorthAList);
    } else {
      taking.from.list->NoteServed();
    }
  }
  return absl::OkStatus();
}

absl::Status Evict(std::span<const KeyDirectory> all, wire::Work& work) {
  ES_RETURN_IF_ERROR(EvictListed(all, work));
  ES_RETURN_IF_ERROR(EvictListed(all, work));  // For the lists that have just run out.
  std::vector<Removal> searches;
  for (const KeyDirectory& keys : all) {
    if (keys.excess() <= 0) continue;
    searches.push_back({keys.table,
                        keys.directory,
                        {.ranking = RankingAt(keys.now(), keys.by_frequency())},
                        keys.excess()});
  }
  return ReleaseLowest(searches, work);
}

// Adds the rows that `trim` drops to a counter of their tables.
absl::Status Counting(std::atomic<int64_t> TablePartition::Counters::* counter,
                      decltype(Evict) trim, std::span<const KeyDirectory> all, wire::Work& work) {
  std::vector<int64_t> before;
  for (const KeyDirectory& keys : all) before.push_back(keys.directory->released());
  absl::Status status = trim(all, work);
  for (size_t i = 0; i < all.size(); ++i) {
    if (!all[i].of_rows()) continue;
    const int64_t freed = all[i].directory->released() - before[i];
    all[i].table->counters().*counter += freed;
    if (Outflow* const outflow = all[i].table->outflow()) {
      ES_RETURN_IF_ERROR(outflow->NoteFreed(freed, work));
    }
  }
  return status;
}

Removal FromCache(TablePartition& table, int64_t count) {
  Cache& cache = *table.storage().cache;
  // A cache's clock bounds its ages, which spares the selection some passes.
  const kernels::Ranking ranking{
      .now = static_cast<uint32_t>(cache.clock),
      .ceiling = static_cast<uint32_t>(std::min<int64_t>(cache.clock + 2, UINT32_MAX))};
  return {&table, &cache.directory, {.ranking = ranking}, count};
}

absl::Status WriteBack(std::span<Removal> removals, wire::Work& work) {
  if (removals.empty()) return absl::OkStatus();
  kernels::Carving carving;
  for (Removal& removal : removals) {
    carving.Add(removal.release.used_slots, removal.count);
    carving.Add(removal.release.used_ids, removal.count);
  }
  ES_RETURN_IF_ERROR(work.Borrow(carving));
  ES_RETURN_IF_ERROR(ReleaseLowest(removals, work));

  std::vector<CachedRows> changed;
  changed.reserve(removals.size());
  for (const Removal& removal : removals) {
    changed.push_back(
        {removal.table, removal.release.used_ids, removal.release.used_slots, removal.used});
  }
  return Fatal(MoveRows(changed, Toward::kHost, work));
}

}  // namespace

absl::Status TrimKeys(std::span<const std::shared_ptr<TablePartition>> tables, wire::Work& work) {
  std::vector<KeyDirectory> all;
  for (const std::shared_ptr<TablePartition>& table : tables) {
    if (!table->keyed()) continue;
    Storage& storage = table->storage();
    all.push_back({table.get(), &*storage.keys});
    if (storage.candidates) all.push_back({table.get(), &*storage.candidates});
  }
  ES_RETURN_IF_ERROR(Counting(&TablePartition::Counters::expired, Expire, all, work));
  return Counting(&TablePartition::Counters::evicted, Evict, all, work);
}

bool IsOverBudget(TablePartition& table) {
  if (!table.cached() || !table.allocated()) return false;
  const Cache& cache = *table.storage().cache;
  return cache.directory.live() > std::max(cache.directory.limit(), cache.in_use);
}

absl::Status TrimCaches(std::span<const std::shared_ptr<TablePartition>> tables, wire::Work& work) {
  std::vector<Removal> removals;
  for (const std::shared_ptr<TablePartition>& table : tables) {
    if (!IsOverBudget(*table)) continue;
    const Cache& cache = *table->storage().cache;
    const int64_t kept = std::max(cache.directory.limit(), cache.in_use);
    removals.push_back(FromCache(*table, cache.directory.live() - kept));
  }
  return WriteBack(removals, work);
}

absl::Status VacateCache(TablePartition& table, int64_t spare, wire::Work& work) {
  const Directory& directory = table.storage().cache->directory;
  Removal removal = FromCache(table, std::min(spare - directory.spare(), directory.live()));
  return removal.count > 0 ? WriteBack({&removal, 1}, work) : absl::OkStatus();
}

}  // namespace embedshard::server
