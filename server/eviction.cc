#include "server/eviction.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "kernels/status_macros.h"
#include "server/fatal.h"
#include "server/row_traffic.h"

namespace embedshard::server {
namespace {

using kernels::CountRanks;
using kernels::Ranking;

struct Removal {
  Table* table;
  Directory* directory;
  kernels::ReleaseSlots release;
  int64_t count = 0;  // How many to evict by rank, and afterwards how many have gone.
  int64_t used = 0;   // Afterwards, if the release lists them.
};

// A radix selection of the rank that is `wanted` from the bottom.
class Selection {
 public:
  explicit Selection(Removal& removal) : removal_(&removal), wanted_(removal.count) {
    removal.release.ranked = true;
    pass_ = {.directory = removal.directory->view(), .ranking = removal.release.ranking};
    StartWord(pass_.ranking.by_frequency ? 0 : 1);
  }

  bool done() const { return done_; }
  CountRanks Pass(int32_t* buckets) {
    pass_.buckets = buckets;
    return pass_;
  }

  void Narrow(std::span<const int32_t> buckets) {
    uint64_t digit = 0;
    while (buckets[digit] < wanted_) wanted_ -= buckets[digit++];
    pass_.prefix.words[pass_.word] |= digit << pass_.shift;
    done_ = buckets[digit] == wanted_;  // As it must be at the last digit: ranks are distinct.
    if (done_) {
      Ranking::Rank& last = removal_->release.last = pass_.prefix;
      last.words[pass_.word] |= (uint64_t{1} << pass_.shift) - 1;
      std::fill(last.words + pass_.word + 1, std::end(last.words), ~uint64_t{0});
    } else if (pass_.shift == 0) {
      StartWord(pass_.word + 1);
    } else {
      pass_.shift -= CountRanks::kDigitBits;
    }
  }

 private:
  void StartWord(int word) {
    const int bits = word == 2 ? 64 : std::bit_width(pass_.ranking.ceiling);
    pass_.word = word;
    pass_.shift = (bits - 1) / CountRanks::kDigitBits * CountRanks::kDigitBits;
  }

  Removal* removal_;
  int64_t wanted_;
  CountRanks pass_;
  bool done_ = false;
};

// Makes each release take exactly its `count` lowest ranks.
absl::Status Select(std::span<Removal> removals, wire::Work& work) {
  std::vector<Selection> open(removals.begin(), removals.end());
  while (!open.empty()) {
    ES_ASSIGN_OR_RETURN(const auto counters, work.NewCounters(open.size() * CountRanks::kBuckets));
    std::vector<kernels::Operation> passes;
    for (size_t i = 0; i < open.size(); ++i) {
      passes.emplace_back(open[i].Pass(counters.on_device + i * CountRanks::kBuckets));
    }
    ES_RETURN_IF_ERROR(work.backend().Run(passes));
    ES_RETURN_IF_ERROR(work.Read(counters));
    for (size_t i = 0; i < open.size(); ++i) {
      open[i].Narrow(counters.values.subspan(i * CountRanks::kBuckets, CountRanks::kBuckets));
    }
    std::erase_if(open, [](const Selection& selection) { return selection.done(); });
  }
  return absl::OkStatus();
}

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

Ranking RankingAt(int64_t now, bool by_frequency) {
  return {.now = static_cast<uint32_t>(now),
          .ceiling = static_cast<uint32_t>(std::min<int64_t>(now + 2, UINT32_MAX)),
          .by_frequency = by_frequency};
}

bool OfRows(const Removal& removal) { return removal.directory == &*removal.table->storage().keys; }

}  // namespace

absl::Status TrimKeys(std::span<const std::shared_ptr<Table>> tables, wire::Work& work) {
  std::vector<Removal> all;
  for (const std::shared_ptr<Table>& table : tables) {
    if (!table->keyed()) continue;
    const Keys& keys = *table->definition().keys;
    const int64_t now = table->counters().step;
    const auto age = static_cast<uint32_t>(keys.time_to_live);
    const bool by_frequency = keys.when_full == WhenFull::kEvictLeastFrequent;
    Storage& storage = table->storage();
    all.push_back(
        {table.get(), &*storage.keys, {.ranking = RankingAt(now, by_frequency), .age = age}});
    if (!storage.candidates) continue;
    const auto uses = static_cast<uint32_t>(keys.admit_after);
    all.push_back({table.get(),
                   &*storage.candidates,
                   {.ranking = RankingAt(now, false), .age = age, .uses = uses}});
  }

  std::vector<Removal> due = all;
  std::erase_if(due, [](const Removal& r) { return r.release.age == 0 && r.release.uses == 0; });
  ES_RETURN_IF_ERROR(Release(due, work));
  for (const Removal& removal : due) {
    if (OfRows(removal)) removal.table->counters().expired += removal.count;
  }

  for (Removal& removal : all)
    removal.count = removal.directory->live() - removal.directory->limit();
  std::erase_if(all, [](const Removal& removal) {
    return removal.count <= 0 || (OfRows(removal) && removal.table->definition().may_refuse());
  });
  ES_RETURN_IF_ERROR(Select(all, work));
  ES_RETURN_IF_ERROR(Release(all, work));
  for (const Removal& removal : all) {
    if (OfRows(removal)) removal.table->counters().evicted += removal.count;
  }
  return absl::OkStatus();
}

bool IsOverBudget(Table& table) {
  if (!table.cached() || !table.allocated()) return false;
  const Cache& cache = *table.storage().cache;
  return cache.directory.live() > std::max(cache.directory.limit(), cache.in_use);
}

absl::Status TrimCaches(std::span<const std::shared_ptr<Table>> tables, wire::Work& work) {
  std::vector<Removal> removals;
  for (const std::shared_ptr<Table>& table : tables) {
    if (!IsOverBudget(*table)) continue;
    Cache& cache = *table->storage().cache;
    removals.push_back({table.get(),
                        &cache.directory,
                        {.ranking = RankingAt(cache.clock, false)},
                        cache.directory.live() - std::max(cache.directory.limit(), cache.in_use)});
  }
  if (removals.empty()) return absl::OkStatus();
  kernels::Carving carving;
  for (Removal& removal : removals) {
    carving.Add(removal.release.used_slots, removal.count);
    carving.Add(removal.release.used_ids, removal.count);
  }
  ES_RETURN_IF_ERROR(work.Borrow(carving));
  ES_RETURN_IF_ERROR(Select(removals, work));
  ES_RETURN_IF_ERROR(Release(removals, work));

  std::vector<CachedRows> changed;
  changed.reserve(removals.size());
  for (const Removal& removal : removals) {
    changed.push_back(
        {removal.table, removal.release.used_ids, removal.release.used_slots, removal.used});
  }
  return Fatal(MoveRows(changed, Toward::kHost, work));
}

}  // namespace embedshard::server
