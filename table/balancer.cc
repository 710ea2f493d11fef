#include "table/balancer.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/size_text.h"
#include "table/checks.h"

namespace embedshard {
namespace {

// Shards whose loads are this near the mean are left alone, as moving rows has its cost.
constexpr double kTolerance = 0.15;
// A split changes the order of sums. So it takes a shard with this many times the mean load, and
// must lower the sum of the loads' squares by this share.
constexpr double kWorthSplitting = 1.4;
constexpr double kLeastGain = 0.05;
constexpr int64_t kLargestUnsplit = int64_t{64} << 20;
constexpr int64_t kMostCutsPerShard = 4;

// Which sizes of keyed tables a plan makes room for, and in how much of the shards' memory.
struct Allowance {
  bool when_full;
  double share;
};

struct Piece {
  size_t table;
  int32_t from;   // -1 for a partition that a split makes.
  int32_t shard;  // -1 until it has a place.
  double load;
};

// The tables, each in a given number of partitions, and the places of those.
struct Arrangement {
  double Spread() const {
    return std::inner_product(loads.begin(), loads.end(), loads.begin(), 0.0);
  }
  double Mean() const {
    return std::accumulate(loads.begin(), loads.end(), 0.0) / static_cast<double>(loads.size());
  }

  std::vector<int32_t> cuts;  // Of each table.
  std::vector<Piece> pieces;  // Table after table.
  std::vector<double> loads;  // This and the next two have one for each shard.
  std::vector<Bytes> held;
  std::vector<Bytes> arriving;
  std::optional<size_t> unplaced;  // A table for which there is no room.
};

class Balancer {
 public:
  Balancer(std::span<const PlacedTable> tables, std::span<const Room> rooms, Allowance allowance,
           bool even_out)
      : tables_(tables), rooms_(rooms), allowance_(allowance) {
    double room = 0;
    double memory = 0;
    for (const Room& one : rooms) room += static_cast<double>(one.total.device);
    for (size_t t = 0; t < tables.size(); ++t) {
      memory += static_cast<double>(Size(t, 1, 0).total());
      present_bytes_ += static_cast<double>(Present(t, 1, 0).total());
      for (const Traffic& own : tables[t].traffic) traffic_ += own.BytesOf(tables[t].definition);
    }
    // Beside traffic, memory counts as far as it is scarce.
    memory_weight_ = traffic_ > 0 ? 1 / std::max(room, memory) : 1 / std::max(memory, 1.0);
    even_out_ = even_out || traffic_ > 0;
  }

  absl::StatusOr<std::vector<TableLayout>> Plan() {
    std::vector<int32_t> cuts;
    for (const PlacedTable& table : tables_) cuts.push_back(table.layout.partitions());
    Arrangement best = Arrange(cuts);
    const int64_t most = std::min<int64_t>(kMostCutsPerShard * std::ssize(rooms_), kMostPartitions);
    while (best.unplaced) {
      const size_t table = *best.unplaced;
      if (!MaySplit(table) || cuts[table] >= most) return NoRoom(table);
      cuts[table] = FinerThan(cuts[table]);
      too_large_.insert(table);
      best = Arrange(cuts);
    }
    std::set<size_t> tried;
    while (const std::optional<size_t> table = FindHot(best, tried)) {
      tried.insert(*table);
      if (std::optional<Arrangement> split = Split(best, *table)) best = *std::move(split);
    }
    return LayoutsOf(best);
  }

 private:
  static int32_t FinerThan(int32_t cuts) { return cuts + cuts / 8 + 1; }

  bool MaySplit(size_t t) const {
    const TableDefinition& table = tables_[t].definition;
    return table.most_rows() * BytesPerRow(table) > kLargestUnsplit;
  }

  // Of one of a table's partitions on a shard: now, and as the plan allows for it.
  Bytes Present(size_t t, int32_t cuts, int32_t shard) const {
    return Footprint::Of(tables_[t].definition, cuts, rooms_[shard].on_gpu)
        .For(tables_[t].rows / cuts);
  }
  Bytes Size(size_t t, int32_t cuts, int32_t shard) const {
    if (!allowance_.when_full) return Present(t, cuts, shard);
    return Footprint::Of(tables_[t].definition, cuts, rooms_[shard].on_gpu).WhenFull();
  }

  // A split shares out the ids. Every partition still sends a row for each bag that it has an id
  // of.
  Traffic TrafficOf(size_t t, int32_t cuts, int32_t partition) const {
    const std::vector<Traffic>& measured = tables_[t].traffic;
    if (std::ssize(measured) == cuts) return measured[partition];
    Traffic all;
    for (const Traffic& own : measured) all = {all.ids + own.ids, all.rows + own.rows};
    return {all.ids / cuts, std::min(all.rows / tables_[t].layout.partitions(), all.ids / cuts)};
  }

  double LoadOf(size_t t, int32_t cuts, int32_t partition) const {
    const double memory = memory_weight_ * static_cast<double>(Size(t, cuts, 0).total());
    if (traffic_ == 0) return memory;
    return memory + TrafficOf(t, cuts, partition).BytesOf(tables_[t].definition) / traffic_;
  }

  // What a shard must find room for while it still has its old partitions.
  Bytes Arrival(const Arrangement& state, const Piece& piece, int32_t shard) const {
    return piece.from == shard ? Bytes() : Present(piece.table, state.cuts[piece.table], shard);
  }

  bool Fits(const Arrangement& state, const Piece& piece, int32_t shard) const {
    const Bytes size = Size(piece.table, state.cuts[piece.table], shard);
    return (state.held[shard] + size).FitsIn(rooms_[shard].Share(allowance_.share)) &&
           (state.arriving[shard] + Arrival(state, piece, shard)).FitsIn(rooms_[shard].free);
  }

  void Move(Arrangement& state, Piece& piece, int32_t to) const {
    const int32_t cuts = state.cuts[piece.table];
    if (const int32_t from = std::exchange(piece.shard, to); from >= 0) {
      state.loads[from] -= piece.load;
      state.held[from] = state.held[from] - Size(piece.table, cuts, from);
      state.arriving[from] = state.arriving[from] - Arrival(state, piece, from);
    }
    state.loads[to] += piece.load;
    state.held[to] = state.held[to] + Size(piece.table, cuts, to);
    state.arriving[to] = state.arriving[to] + Arrival(state, piece, to);
  }

  std::vector<int32_t> LightestFirst(const Arrangement& state) const {
    std::vector<int32_t> shards(rooms_.size());
    std::iota(shards.begin(), shards.end(), 0);
    std::ranges::stable_sort(shards, {}, [&](int32_t shard) { return state.loads[shard]; });
    return shards;
  }

  // Partitions stay where they are if they can. The others, largest first, go to the lightest
  // shard that has room.
  Arrangement Arrange(const std::vector<int32_t>& cuts) const {
    const auto shards = static_cast<int32_t>(rooms_.size());
    Arrangement state{cuts,
                      {},
                      std::vector<double>(shards),
                      std::vector<Bytes>(shards),
                      std::vector<Bytes>(shards)};
    for (size_t t = 0; t < tables_.size(); ++t) {
      const TableLayout& layout = tables_[t].layout;
      for (int32_t p = 0; p < cuts[t]; ++p) {
        const int32_t from = cuts[t] == layout.partitions() ? layout.owners[p] : -1;
        state.pieces.push_back({t, from, -1, LoadOf(t, cuts[t], p)});
      }
    }
    std::vector<Piece*> order;
    for (Piece& piece : state.pieces) order.push_back(&piece);
    std::ranges::stable_sort(order, std::greater(), [&](const Piece* piece) {
      return Size(piece->table, cuts[piece->table], 0).total();
    });
    // Small tables cannot be split to fit, so they keep their places first.
    for (const bool large : {false, true}) {
      for (Piece* const piece : order) {
        if (MaySplit(piece->table) != large || piece->from < 0 || piece->from >= shards) continue;
        if (Fits(state, *piece, piece->from)) Move(state, *piece, piece->from);
      }
    }
    for (Piece* const piece : order) {
      if (piece->shard >= 0) continue;
      const std::vector<int32_t> lightest = LightestFirst(state);
      const auto to =
          std::ranges::find_if(lightest, [&](int32_t s) { return Fits(state, *piece, s); });
      if (to == lightest.end()) {
        state.unplaced = piece->table;
        return state;
      }
      Move(state, *piece, *to);
    }
    while (even_out_ && Improve(state)) continue;
    return state;
  }

  // Moves one partition from a heavier shard to a lighter, unless they are all even enough.
  bool Improve(Arrangement& state) const {
    const double mean = state.Mean();
    const std::vector<int32_t> lightest = LightestFirst(state);
    std::vector<std::vector<Piece*>> by_shard(rooms_.size());
    for (Piece& piece : state.pieces) by_shard[piece.shard].push_back(&piece);
    for (auto heavy = lightest.rbegin(); heavy != lightest.rend(); ++heavy) {
      for (const int32_t light : lightest) {
        const double gap = state.loads[*heavy] - state.loads[light];
        const bool even = state.loads[*heavy] <= (1 + kTolerance) * mean &&
                          state.loads[light] >= (1 - kTolerance) * mean;
        if (even || gap <= kTolerance * mean) break;
        Piece* const piece = BestToMove(state, by_shard[*heavy], light, gap);
        if (piece == nullptr) continue;
        Move(state, *piece, light);
        return true;
      }
    }
    return false;
  }

  // The one that narrows the gap most for the bytes that it takes to move.
  Piece* BestToMove(const Arrangement& state, std::span<Piece* const> pieces, int32_t to,
                    double gap) const {
    const double share = std::max(present_bytes_, 1.0) / static_cast<double>(rooms_.size());
    Piece* best = nullptr;
    double best_score = 0;
    for (Piece* const piece : pieces) {
      if (piece->load > (1 - kLeastGain) * gap || !Fits(state, *piece, to)) continue;
      const auto bytes = static_cast<double>(Arrival(state, *piece, to).total());
      const double score = piece->load * (gap - piece->load) / (1 + bytes / share);
      if (score > best_score) {
        best = piece;
        best_score = score;
      }
    }
    return best;
  }

  // The table with the heaviest partition on a shard that has far more than its share.
  std::optional<size_t> FindHot(const Arrangement& state, const std::set<size_t>& tried) const {
    const double limit = kWorthSplitting * state.Mean();
    const Piece* hottest = nullptr;
    for (const Piece& piece : state.pieces) {
      if (!even_out_ || state.loads[piece.shard] <= limit || !MaySplit(piece.table)) continue;
      if (tried.contains(piece.table)) continue;
      if (hottest == nullptr || piece.load > hottest->load) hottest = &piece;
    }
    return hottest != nullptr ? std::optional(hottest->table) : std::nullopt;
  }

  std::optional<Arrangement> Split(const Arrangement& state, size_t table) const {
    std::optional<Arrangement> best;
    std::vector<int32_t> cuts = state.cuts;
    const auto shards = static_cast<int32_t>(rooms_.size());
    while (cuts[table] < shards) {
      cuts[table] = std::min(FinerThan(cuts[table]), shards);
      Arrangement other = Arrange(cuts);
      const double before = (best ? *best : state).Spread();
      if (!other.unplaced && other.Spread() < (1 - kLeastGain) * before) best = std::move(other);
      if (LoadOf(table, cuts[table], 0) <= state.Mean()) break;
    }
    return best;
  }

  std::string ReasonFor(size_t t, const TableLayout& layout) const {
    const TableLayout& before = tables_[t].layout;
    const std::string shape = layout.partitions() == 1
                                  ? "whole"
                                  : absl::StrCat("in ", layout.partitions(), " partitions");
    if (layout.partitions() != before.partitions()) {
      return absl::StrCat(shape, ": a resize has split it, ",
                          too_large_.contains(t) ? "as no shard had room"
                          : traffic_ > 0         ? "to even out the traffic"
                                                 : "to even out the memory");
    }
    if (layout.owners != before.owners) return shape + ", as before: a resize has moved it";
    const bool tied = before.reason.empty();
    if (!tied || layout.IsFixed(tables_[t].definition, static_cast<int32_t>(rooms_.size()))) {
      return before.reason;
    }
    return shape + ", as before a resize";
  }

  std::vector<TableLayout> LayoutsOf(const Arrangement& state) const {
    std::vector<TableLayout> layouts(tables_.size());
    for (const Piece& piece : state.pieces) layouts[piece.table].owners.push_back(piece.shard);
    for (size_t t = 0; t < tables_.size(); ++t) {
      layouts[t].placement = {state.cuts[t], tables_[t].definition.keys.has_value()};
      layouts[t].reason = ReasonFor(t, layouts[t]);
    }
    return layouts;
  }

  absl::Status NoRoom(size_t table) const {
    Bytes total;
    Bytes free;
    for (const Room& room : rooms_) {
      total = total + room.total;
      free = free + room.free;
    }
    return InTable(
        tables_[table].definition.name,
        absl::ResourceExhaustedError(absl::StrFormat(
            "there is no room for its %s. All tables take %s, and %d shards have %s, of which %s "
            "are free for the rows that move",
            BytesText(Present(table, 1, 0).total()),
            BytesText(static_cast<int64_t>(present_bytes_)), rooms_.size(), BytesText(total.device),
            BytesText(free.device))));
  }

  const std::span<const PlacedTable> tables_;
  const std::span<const Room> rooms_;
  const Allowance allowance_;
  bool even_out_ = false;
  double traffic_ = 0;  // These two are of all tables.
  double present_bytes_ = 0;
  double memory_weight_ = 0;  // Of a byte, in a load.
  std::set<size_t> too_large_;
};

}  // namespace

absl::StatusOr<std::vector<TableLayout>> PlanResize(std::span<const PlacedTable> tables,
                                                    std::span<const Room> rooms, bool even_out) {
  absl::StatusOr<std::vector<TableLayout>> layouts;
  for (const Allowance allowance : {Allowance{true, kShareForTables}, {true, 1}, {false, 1}}) {
    layouts = Balancer(tables, rooms, allowance, even_out).Plan();
    if (layouts.ok()) break;
  }
  return layouts;
}

}  // namespace embedshard
