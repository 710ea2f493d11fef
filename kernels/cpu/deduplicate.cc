// Sorts (id, position) pairs and numbers the runs. Ids wider than a pair's key are sorted by their
// low half and then, stably, by their high half.
#include <algorithm>
#include <cstdint>
#include <limits>

#include "kernels/cpu/kernels.h"
#include "kernels/status_macros.h"

namespace embedshard::kernels::cpu {
namespace {

constexpr int64_t kLargestKey = std::numeric_limits<uint32_t>::max();

bool IsWide(const Deduplication& list) { return list.id_limit - 1 > kLargestKey; }

void NumberRuns(const Deduplication& list, const Pair* sorted) {
  const bool wide = IsWide(list);
  int64_t run = -1;
  int64_t run_start = 0;
  int64_t previous = -1;
  for (int64_t i = 0; i < list.ids.size(); ++i) {
    const int64_t id = wide ? list.ids[sorted[i].value] : sorted[i].key;
    run += id != previous ? 1 : 0;
    run_start = id != previous ? i : run_start;
    previous = id;
    list.unique.Set(run, id);
    if (list.frequencies != nullptr)
      list.frequencies[run] = static_cast<int32_t>(i + 1 - run_start);
    list.inverse[sorted[i].value] = static_cast<int32_t>(run);
  }
  *list.unique_count = run + 1;
}

}  // namespace

absl::Status Deduplicate(std::span<const Deduplication> lists, Workspace& workspace) {
  int64_t total = 0;
  for (const Deduplication& list : lists) total += list.ids.size();
  ES_RETURN_IF_ERROR(workspace.scratch.Reserve(2 * total * sizeof(Pair)));
  std::vector<SortList>& sorts = workspace.sort_lists;
  sorts.clear();
  auto* next = workspace.scratch.data<Pair>();
  for (const Deduplication& list : lists) {
    const int64_t size = list.ids.size();
    const int64_t largest = std::clamp<int64_t>(list.id_limit - 1, 0, kLargestKey);
    sorts.push_back({next, next + size, size, static_cast<uint32_t>(largest)});
    next += 2 * size;
  }
  const auto for_each_list = [&](const auto& function) {
    workspace.executor.Run(std::ssize(lists), total * RowWork(0),
                           [&](auto /*isa*/, int64_t i) { function(lists[i], sorts[i]); });
  };

  for_each_list([](const Deduplication& list, const SortList& sort) {
    for (int64_t i = 0; i < sort.size; ++i) {
      sort.pairs[i] = {static_cast<uint32_t>(list.ids[i]), static_cast<uint32_t>(i)};
    }
  });
  workspace.sorter.Sort(sorts, workspace.executor.pool());
  if (std::ranges::any_of(lists, IsWide)) {
    for_each_list([](const Deduplication& list, SortList& sort) {
      if (!IsWide(list)) {
        sort.size = 0;  // It is sorted already.
        return;
      }
      sort.largest_key = static_cast<uint32_t>((list.id_limit - 1) >> 32);
      for (Pair& pair : std::span(sort.pairs, sort.size)) {
        pair.key = static_cast<uint32_t>(list.ids[pair.value] >> 32);
      }
    });
    workspace.sorter.Sort(sorts, workspace.executor.pool());
  }
  for_each_list(
      [](const Deduplication& list, const SortList& sort) { NumberRuns(list, sort.pairs); });
  return absl::OkStatus();
}

}  // namespace embedshard::kernels::cpu
