#include "server/storage/row_traffic.h"

#include <algorithm>
#include <vector>

#include "base/status_macros.h"

namespace embedshard::server {
namespace {

using kernels::RowRanges;

// A GPU remembers the addresses of only a gigabyte or two of host memory, and rows that are spread
// over more cross the bus at a third of its speed. So this puts them roughly in order, if there is
// memory for that.
absl::Status GroupByAddress(std::span<CachedRows> lists, wire::Work& work) {
  std::vector<kernels::GroupByRange> groupings(lists.size());
  kernels::Carving carving;
  for (size_t i = 0; i < lists.size(); ++i) {
    carving.Add(groupings[i].grouped_rows, lists[i].count);
    carving.Add(groupings[i].grouped_slots, lists[i].count);
  }
  const auto counters = work.NewCounters(lists.size() * 2 * RowRanges::kCount);
  const absl::Status memory = counters.ok() ? work.Borrow(carving) : counters.status();
  if (!memory.ok()) return absl::IsResourceExhausted(memory) ? absl::OkStatus() : memory;

  std::vector<kernels::Operation> counts;
  std::vector<kernels::Operation> groups;
  for (size_t i = 0; i < lists.size(); ++i) {
    kernels::GroupByRange& grouping = groupings[i];
    auto& [table, rows, slots, count] = lists[i];
    const int64_t all = table->storage().rows.View(RowField::kWeights).rows;
    grouping.ranges = {rows, count, all / RowRanges::kCount + 1,
                       counters->on_device + i * 2 * RowRanges::kCount};
    grouping.slots = slots;
    grouping.placed = grouping.ranges.sizes + RowRanges::kCount;
    counts.emplace_back(grouping.ranges);
    groups.emplace_back(grouping);
    rows = grouping.grouped_rows;
    slots = grouping.grouped_slots;
  }
  ES_RETURN_IF_ERROR(work.backend().Run(counts));
  return work.backend().Run(groups);
}

}  // namespace

absl::Status MoveRows(std::span<const CachedRows> lists, Toward toward, wire::Work& work) {
  std::vector<CachedRows> moving;
  std::ranges::copy_if(lists, std::back_inserter(moving), &CachedRows::count);
  if (moving.empty()) return absl::OkStatus();
  ES_RETURN_IF_ERROR(GroupByAddress(moving, work));
  std::vector<kernels::RowCopy> copies;
  for (const auto& [table, rows, slots, count] : moving) {
    const Storage& storage = table->storage();
    if (toward == Toward::kCache) {
      storage.rows.AddCopies({rows, count}, storage.cache->slots, {slots, count}, copies);
    } else {
      storage.cache->slots.AddCopies({slots, count}, storage.rows, {rows, count}, copies);
    }
  }
  return work.backend().CopyRows(copies);
}

}  // namespace embedshard::server
