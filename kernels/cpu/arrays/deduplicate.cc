// A hash table for each list, whose entries are places among the distinct ids.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/status_macros.h"
#include "kernels/cpu/arrays/arrays.h"
#include "kernels/rules/id_index.h"

namespace embedshard::kernels::cpu {
namespace {

// A table starts small, so that a list with few distinct ids stays in the cache.
constexpr int64_t kFirstEntries = 4096;
constexpr int64_t kIdsAhead = 16;

int64_t MostEntries(const Deduplication& list) { return 2 * list.ids.size() + 1; }

template <typename Id>
void NumberIds(const Deduplication& list, const Id* ids, uint32_t* entries) {
  const uint64_t salt = HashSalt();
  const int64_t count = list.ids.size();
  const IndexView unique = list.unique.View(0, count);
  uint32_t size = 0;
  const auto entry_of = [&](int64_t id) -> uint32_t& {
    uint32_t at = FirstProbe(id, salt, size);
    while (entries[at] != IdIndex::kEmpty && unique[entries[at]] != id) {
      at = at + 1 == size ? 0 : at + 1;
    }
    return entries[at];
  };

  DistinctCount found;
  for (int64_t i = 0; i < count; ++i) {
    if (3 * int64_t{found.count} >= size && size < MostEntries(list)) {
      size = static_cast<uint32_t>(
          std::min(std::max(4 * int64_t{size}, kFirstEntries), MostEntries(list)));
      std::fill_n(entries, size, IdIndex::kEmpty);
      for (int32_t place = 0; place < found.count; ++place) entry_of(unique[place]) = place;
    }
    __builtin_prefetch(entries + FirstProbe(ids[std::min(i + kIdsAhead, count - 1)], salt, size));
    uint32_t& entry = entry_of(ids[i]);
    if (entry == IdIndex::kEmpty) {
      entry = found.count++;
      list.unique.Set(entry, ids[i]);
      if (list.frequencies != nullptr) list.frequencies[entry] = 0;
      if (list.sought.Is(ids[i])) found.sought_place = static_cast<int32_t>(entry);
    }
    list.inverse[i] = static_cast<int32_t>(entry);
    if (list.frequencies != nullptr) ++list.frequencies[entry];
  }
  *list.result = found;
}

}  // namespace

absl::Status Deduplicate(std::span<const Deduplication> lists, Workspace& workspace) {
  std::vector<int64_t> firsts = {0};
  for (const Deduplication& list : lists) firsts.push_back(firsts.back() + MostEntries(list));
  ES_RETURN_IF_ERROR(workspace.scratch.Reserve(firsts.back() * sizeof(uint32_t)));
  workspace.executor.Run(
      std::ssize(lists), firsts.back() * RowWork(0), [&](auto /*isa*/, int64_t i) {
        WithIds(lists[i].ids, [&](const auto* ids) {
          NumberIds(lists[i], ids, workspace.scratch.data<uint32_t>() + firsts[i]);
        });
      });
  return absl::OkStatus();
}

}  // namespace embedshard::kernels::cpu
