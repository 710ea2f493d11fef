#include "kernels/cpu/update/plan.h"

#include <algorithm>
#include <limits>
#include <tuple>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"

namespace embedshard::kernels::cpu {
namespace {

bool NeedsBags(const Feature& feature) {
  return feature.pooling == Pooling::kMax ||
         (feature.pooling == Pooling::kSum && feature.id_weights != nullptr);
}

bool NeedsBagScales(const Feature& feature, const TableView& table) {
  return feature.pooling == Pooling::kMean &&
         (feature.lengths.shortest != feature.lengths.longest || feature.mean_counts != nullptr ||
          table.padding_row != kNoPadding);
}

int64_t ValuesOf(const Feature& feature) {
  return NeedsBags(feature) ? feature.ids.size() : feature.outputs();
}

float MeanScale(int64_t count) { return count > 0 ? 1 / static_cast<float>(count) : 0; }

// Gives each feature its pairs, its values and its arrays, and each table its list to sort.
void LayOut(const Batch& batch, int64_t id_count, CpuPlan& plan, Workspace& workspace) {
  plan.sources.clear();
  for (int32_t f = 0; f < std::ssize(batch.features); ++f) {
    if (!batch.features[f].ids.empty()) plan.sources.push_back({.feature = f});
  }
  std::ranges::sort(plan.sources, {}, [&](const Source& source) {
    return std::tuple(batch.features[source.feature].table, source.feature);
  });
  plan.tables.assign(batch.tables.size(), {});
  workspace.sort_lists.assign(batch.tables.size(), {});
  workspace.slices.Clear();

  auto* const pairs = plan.memory.data<Pair>();
  auto* words = reinterpret_cast<int32_t*>(pairs + id_count);
  int64_t next_pair = 0;
  int64_t next_value = 0;
  for (int64_t s = 0; s < std::ssize(plan.sources); ++s) {
    Source& source = plan.sources[s];
    const Feature& feature = batch.features[source.feature];
    const TableView& table = batch.tables[feature.table];
    SortList& list = workspace.sort_lists[feature.table];
    if (plan.tables[feature.table].source_count++ == 0) {
      plan.tables[feature.table].first_source = s;
      list = {.pairs = pairs + next_pair,
              .spare = workspace.scratch.data<Pair>() + next_pair,
              .largest_key = static_cast<uint32_t>(table.weights.rows - 1)};
    }
    list.size += feature.ids.size();
    source.first_pair = next_pair;
    source.first_value = static_cast<uint32_t>(next_value);
    next_pair += feature.ids.size();
    next_value += ValuesOf(feature);
    if (NeedsBags(feature)) {
      source.bags = words;
      words += feature.ids.size();
    } else if (NeedsBagScales(feature, table)) {
      source.bag_scales = reinterpret_cast<float*>(words);
      words += feature.outputs();
    } else if (feature.pooling == Pooling::kMean) {
      source.scale = MeanScale(feature.lengths.longest);
    }
    workspace.slices.Add(feature, s, 0);
  }
}

template <typename Id>
void WritePairs(const Id* ids, const Feature& feature, int64_t padding_row, const Source& source,
                const Slice& slice, Pair* pairs) {
  const uint32_t first_value = source.first_value;
  const auto write = [&](int64_t i, int64_t index) {
    pairs[i] = {static_cast<uint32_t>(ids[i]), first_value + static_cast<uint32_t>(index)};
  };
  if (feature.pooling == Pooling::kNone) {
    for (int64_t i = slice.begin; i < slice.end; ++i) write(i, i);
    return;
  }
  for (int64_t bag = slice.begin; bag < slice.end; ++bag) {
    const int64_t begin = feature.offsets[bag];
    const int64_t end = feature.offsets[bag + 1];
    if (source.bags != nullptr) {
      for (int64_t i = begin; i < end; ++i) write(i, i);
      std::fill(source.bags + begin, source.bags + end, static_cast<int32_t>(bag));
    } else {
      for (int64_t i = begin; i < end; ++i) write(i, bag);
    }
    if (source.bag_scales != nullptr) {
      source.bag_scales[bag] =
          MeanScale(feature.mean_counts != nullptr
                        ? feature.mean_counts[bag]
                        : end - begin - std::count(ids + begin, ids + end, padding_row));
    }
  }
}

// Cuts one table's sorted pairs into tiles. Only the rows at the cuts are searched for.
void CutTiles(const TableView& table, int32_t index, const SortList& list, CpuPlan& plan) {
  const int64_t dim = table.weights.cols;
  const int64_t tile_ids = std::min(RowsPerTask(dim), kPieceIds);
  const Pair* const pairs = plan.pairs();
  const int64_t table_end = list.pairs - pairs + list.size;
  for (int64_t begin = list.pairs - pairs; begin < table_end;) {
    const int64_t cut = std::min(begin + tile_ids, table_end);
    const uint32_t row = pairs[cut - 1].key;
    // Most rows are short, so look nearby first.
    int64_t reach = 1;
    while (cut + reach < table_end && pairs[cut + reach].key == row) reach *= 4;
    const auto run = std::ranges::equal_range(
        pairs + begin, pairs + std::min(cut + reach, table_end), row, {}, &Pair::key);
    const int64_t run_begin = run.begin() - pairs;
    const int64_t run_end = run.end() - pairs;

    const bool hot = run_end - run_begin > kPieceIds;
    const int64_t end = hot ? run_begin : run_end;
    if (begin < end) plan.tiles.push_back({.table = index, .begin = begin, .end = end});
    if (hot && row != table.padding_row) {
      HotRow hot_row{.table = index, .row = row, .first_partial = plan.partial_floats};
      for (int64_t at = run_begin; at < run_end; at += kPieceIds, ++hot_row.pieces) {
        plan.tiles.push_back({index, at, std::min(at + kPieceIds, run_end), plan.partial_floats});
        plan.partial_floats += dim;
      }
      plan.hot_rows.push_back(hot_row);
    }
    begin = run_end;
  }
  plan.work += list.size * RowWork(dim);
}

}  // namespace

absl::Status MakePlan(const Batch& batch, CpuPlan& plan, Workspace& workspace) {
  int64_t ids = 0;
  int64_t values = 0;
  int64_t words = 0;
  for (const Feature& feature : batch.features) {
    if (feature.ids.empty()) continue;
    ids += feature.ids.size();
    values += ValuesOf(feature);
    if (NeedsBags(feature) || NeedsBagScales(feature, batch.tables[feature.table])) {
      words += ValuesOf(feature);
    }
  }
  if (ids > kMaxBatchSize || values > std::numeric_limits<uint32_t>::max()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "got a batch of %d ids, want at most %d ids and as many bags", ids, kMaxBatchSize));
  }
  ES_RETURN_IF_ERROR(workspace.scratch.Reserve(ids * sizeof(Pair)));
  ES_RETURN_IF_ERROR(plan.memory.Reserve(ids * sizeof(Pair) + words * sizeof(int32_t)));
  plan.tiles.clear();
  plan.hot_rows.clear();
  plan.partial_floats = 0;
  plan.work = 0;
  LayOut(batch, ids, plan, workspace);

  const Slices& slices = workspace.slices;
  workspace.executor.Run(slices.size(), slices.work(), [&](auto /*isa*/, int64_t i) {
    const Source& source = plan.sources[slices[i].feature];
    const Feature& feature = batch.features[source.feature];
    const int64_t padding_row = batch.tables[feature.table].padding_row;
    Pair* const pairs = plan.memory.data<Pair>() + source.first_pair;
    WithIds(feature.ids, [&](const auto* typed_ids) {
      WritePairs(typed_ids, feature, padding_row, source, slices[i], pairs);
    });
  });
  workspace.sorter.Sort(workspace.sort_lists, workspace.executor.pool());
  for (int32_t t = 0; t < std::ssize(batch.tables); ++t) {
    const SortList& list = workspace.sort_lists[t];
    if (list.size > 0) CutTiles(batch.tables[t], t, list, plan);
  }
  return absl::OkStatus();
}

}  // namespace embedshard::kernels::cpu
