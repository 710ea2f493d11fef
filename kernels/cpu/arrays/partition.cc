// A counting sort by partition: one pass counts each partition's ids and bags, and a second deals
// them out.
#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/status_macros.h"
#include "kernels/cpu/arrays/arrays.h"

namespace embedshard::kernels::cpu {
namespace {

constexpr int32_t kNone = -1;

struct Cursor {
  int32_t id = 0;
  int32_t bag = 0;
  int32_t last_bag = kNone;  // Of the input.
};

// Calls visit(bag, begin, end) for each bag.
template <typename Visit>
void ForEachBag(const Partitioning& list, Visit visit) {
  const bool bags = !list.offsets.empty();
  const int64_t count = bags ? list.offsets.size() - 1 : list.ids.size();
  for (int32_t bag = 0; bag < count; ++bag) {
    visit(bag, bags ? list.offsets[bag] : bag, bags ? list.offsets[bag + 1] : bag + 1);
  }
}

// Notes each id's partition, writes the starts, and leaves the cursors at them.
void Count(const Partitioning& list, std::span<Cursor> cursors, int32_t* partition_of) {
  const MaybeId padding = list.offsets.empty() ? MaybeId() : list.padding;
  std::ranges::fill(cursors, Cursor());
  ForEachBag(list, [&](int32_t bag, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      partition_of[i] = padding.Is(list.ids[i]) ? kNone : list.placement.PartitionOf(list.ids[i]);
      if (partition_of[i] == kNone) continue;
      Cursor& cursor = cursors[partition_of[i]];
      cursor = {cursor.id + 1, cursor.bag + (cursor.last_bag != bag ? 1 : 0), bag};
    }
  });
  list.id_starts[0] = list.bag_starts[0] = 0;
  for (size_t partition = 0; partition < cursors.size(); ++partition) {
    list.id_starts[partition + 1] = list.id_starts[partition] + cursors[partition].id;
    list.bag_starts[partition + 1] = list.bag_starts[partition] + cursors[partition].bag;
    if (!list.offsets.empty())
      list.sorted_offsets[list.bag_starts[partition + 1] + partition] = cursors[partition].id;
    cursors[partition] = {list.id_starts[partition], list.bag_starts[partition]};
  }
}

void Deal(const Partitioning& list, std::span<Cursor> cursors, const int32_t* partition_of) {
  const bool bags = !list.offsets.empty();
  ForEachBag(list, [&](int32_t bag, int64_t begin, int64_t end) {
    const bool sized = bags && list.bag_sizes != nullptr;
    const int64_t size =
        sized ? end - begin - std::count(partition_of + begin, partition_of + end, kNone) : 0;
    for (int64_t i = begin; i < end; ++i) {
      const int32_t partition = partition_of[i];
      if (partition == kNone) continue;
      Cursor& cursor = cursors[partition];
      if (cursor.last_bag != bag) {
        cursor.last_bag = bag;
        list.places[cursor.bag] = bag;
        if (bags)
          list.sorted_offsets[int64_t{cursor.bag} + partition] =
              cursor.id - list.id_starts[partition];
        if (sized) list.bag_sizes[cursor.bag] = static_cast<int32_t>(size);
        ++cursor.bag;
      }
      list.sorted_ids.Set(cursor.id, list.ids[i]);
      if (list.id_weights != nullptr) list.sorted_weights[cursor.id] = list.id_weights[i];
      ++cursor.id;
    }
  });
}

}  // namespace

absl::Status Partition(std::span<const Partitioning> lists, Workspace& workspace) {
  // Each list takes its cursors, and then a partition for each id, from these words of the scratch.
  constexpr int64_t kCursorWords = sizeof(Cursor) / sizeof(int32_t);
  std::vector<int64_t> firsts = {0};
  for (const Partitioning& list : lists) {
    firsts.push_back(firsts.back() + list.placement.partitions * kCursorWords + list.ids.size());
  }
  ES_RETURN_IF_ERROR(workspace.scratch.Reserve(firsts.back() * sizeof(int32_t)));
  workspace.executor.Run(
      std::ssize(lists), firsts.back() * RowWork(0), [&](auto /*isa*/, int64_t i) {
        int32_t* const words = workspace.scratch.data<int32_t>() + firsts[i];
        const std::span cursors(reinterpret_cast<Cursor*>(words), lists[i].placement.partitions);
        int32_t* const partition_of = words + cursors.size() * kCursorWords;
        Count(lists[i], cursors, partition_of);
        Deal(lists[i], cursors, partition_of);
      });
  return absl::OkStatus();
}

}  // namespace embedshard::kernels::cpu
