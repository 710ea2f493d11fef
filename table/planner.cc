#include "table/planner.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/size_text.h"
#include "table/checks.h"

namespace embedshard {
namespace {

// Finer cuts than this for each shard fill the gaps little better.
constexpr int64_t kMostCutsPerShard = 4;

Bytes FullBytes(const TableDefinition& table, int32_t partitions, const Room& room) {
  return Footprint::Of(table, partitions, room.on_gpu).WhenFull();
}

// Gives tables their places, one after another.
class Placer {
 public:
  explicit Placer(std::span<const Room> rooms)
      : rooms_(rooms), planned_(rooms.size()), pending_(rooms.size()) {}

  // `in_memory` is true if the shards' free memory leaves the table out already.
  void Note(const TableDefinition& table, const TableLayout& layout, bool in_memory) {
    for (const int32_t shard : layout.owners) {
      // A keyed table that will never fit must not keep all others away.
      Bytes bytes = FullBytes(table, layout.partitions(), rooms_[shard]);
      if (table.keys && !(planned_[shard] + bytes).FitsIn(rooms_[shard].total)) bytes = {};
      planned_[shard] = planned_[shard] + bytes;
      if (!in_memory) pending_[shard] = pending_[shard] + bytes;
    }
  }

  bool Fits(const TableDefinition& table, const TableLayout& layout) const {
    return FitsIn(table, layout, Left(1)) && FitsIn(table, layout, Free(1));
  }

  // With at least so many partitions.
  absl::StatusOr<TableLayout> Place(const TableDefinition& table, int32_t least) const {
    TableLayout fixed = TableLayout::Of(table, static_cast<int32_t>(rooms_.size()));
    const bool whole = fixed.partitions() == 1 && least == 1;
    if (whole && (rooms_.size() == 1 || Fits(table, fixed))) {
      fixed.reason = "whole: it fits one shard";
      return fixed;
    }
    std::optional<TableLayout> layout = Cut(table, least, Left(kShareForTables));
    if (!layout) layout = Cut(table, least, Left(1));
    if (layout && FitsIn(table, *layout, Free(1))) return *std::move(layout);

    // Other programs take up the devices.
    if (std::optional<TableLayout> other = Cut(table, least, Free(kShareForTables))) {
      other->reason += ", as only so much is free";
      return *std::move(other);
    }
    // It may never fill, or the tables before it may not. A shard refuses what it cannot hold now.
    if (table.keys || FitsIn(table, fixed, Free(1))) {
      fixed.reason = "spread evenly: the tables do not fit when they are full";
      return fixed;
    }
    int64_t free = 0;
    for (const Bytes& bytes : Free(1))
      free += table.gpu_budget_bytes ? bytes.total() : bytes.device;
    return InTable(table.name,
                   absl::ResourceExhaustedError(absl::StrFormat(
                       "it needs %d bytes, and the %d shards have %d bytes free; add shards",
                       FullBytes(table, 1, rooms_[0]).total(), rooms_.size(), free)));
  }

 private:
  // What each shard has left of a share of all its memory, and of that which is free.
  std::vector<Bytes> Left(double share) const {
    std::vector<Bytes> left;
    for (const Room& room : rooms_) left.push_back(room.Share(share) - planned_[left.size()]);
    return left;
  }
  std::vector<Bytes> Free(double share) const {
    std::vector<Bytes> left;
    for (const Room& room : rooms_) {
      left.push_back(Room{.total = room.free}.Share(share) - pending_[left.size()]);
    }
    return left;
  }

  static bool Takes(const Bytes& bytes, const Bytes& left) {
    return bytes.FitsIn({left.device, std::max<int64_t>(left.host, 0)});
  }

  bool FitsIn(const TableDefinition& table, const TableLayout& layout,
              std::vector<Bytes> left) const {
    return std::ranges::all_of(layout.owners, [&](int32_t shard) {
      const Bytes bytes = FullBytes(table, layout.partitions(), rooms_[shard]);
      return Takes(bytes, std::exchange(left[shard], left[shard] - bytes));
    });
  }

  // Each partition goes where the most is left.
  std::optional<std::vector<int32_t>> Deal(const TableDefinition& table, int32_t partitions,
                                           std::vector<Bytes> left) const {
    const Footprint footprint = Footprint::Of(table, partitions, /*on_gpu=*/false);
    if (footprint.rows > footprint.most_rows()) return std::nullopt;
    std::vector<Bytes> sizes;
    for (const Room& room : rooms_) sizes.push_back(FullBytes(table, partitions, room));
    std::vector<int32_t> owners;
    while (std::ssize(owners) < partitions) {
      int32_t best = -1;
      for (int32_t shard = 0; shard < std::ssize(left); ++shard) {
        if (!Takes(sizes[shard], left[shard])) continue;
        if (best < 0 || left[shard].device > left[best].device) best = shard;
      }
      if (best < 0) return std::nullopt;
      left[best] = left[best] - sizes[best];
      owners.push_back(best);
    }
    std::ranges::sort(owners);
    return owners;
  }

  std::optional<TableLayout> Cut(const TableDefinition& table, int32_t least,
                                 const std::vector<Bytes>& left) const {
    const int64_t most = std::min<int64_t>(kMostCutsPerShard * std::ssize(left), kMostPartitions);
    for (int32_t partitions = least; partitions <= most; partitions += partitions / 32 + 1) {
      std::optional<std::vector<int32_t>> owners = Deal(table, partitions, left);
      if (!owners) continue;
      const std::string size = BytesText(FullBytes(table, 1, rooms_[0]).total());
      std::string reason = "whole: it fits one shard";
      if (partitions > 1) {
        reason =
            partitions == least
                ? absl::StrCat("in ", partitions, " partitions, as it was saved")
                : absl::StrFormat("in %d partitions: its %s do not fit in fewer", partitions, size);
      }
      return TableLayout{{partitions, table.keys.has_value()}, *std::move(owners), reason};
    }
    return std::nullopt;
  }

  const std::span<const Room> rooms_;
  std::vector<Bytes> planned_;  // On each shard, when the tables are full.
  std::vector<Bytes> pending_;  // Of that, what has yet to be allocated.
};

}  // namespace

absl::StatusOr<TableLayout> PlanNewTable(const TableDefinition& definition,
                                         std::span<const PlacedTable> others,
                                         std::span<const Room> rooms) {
  Placer placer(rooms);
  for (const PlacedTable& table : others) {
    placer.Note(table.definition, table.layout, /*in_memory=*/true);
  }
  return placer.Place(definition, 1);
}

std::vector<TableLayout> PlanRestore(std::span<const PlacedTable> saved, int saved_shards,
                                     std::span<const Room> rooms) {
  const auto shards = static_cast<int32_t>(rooms.size());
  // Those that have no choice go first, and then the largest.
  std::vector<size_t> order(saved.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) {
    return saved[i].layout.reason.empty() ? INT64_MAX
                                          : FullBytes(saved[i].definition, 1, rooms[0]).total();
  });
  Placer placer(rooms);
  std::vector<TableLayout> layouts(saved.size());
  for (const size_t i : order) {
    const TableDefinition& table = saved[i].definition;
    const TableLayout& before = saved[i].layout;
    layouts[i] = TableLayout::Of(table, shards);
    if (!before.reason.empty()) {
      // A shard that takes a partition as it was saved reads only that one's files.
      const bool as_many = shards == saved_shards;
      const int32_t least = before.partitions() <= shards ? before.partitions() : 1;
      layouts[i] =
          as_many && (table.keys || placer.Fits(table, before))
              ? before
              : placer.Place(table, as_many ? before.partitions() : least).value_or(layouts[i]);
    }
    placer.Note(table, layouts[i], /*in_memory=*/false);
  }
  return layouts;
}

}  // namespace embedshard
