#include "table/footprint.h"

#include <algorithm>
#include <cmath>

#include "table/layout.h"

namespace embedshard {
namespace {

// Of a keyed table: the ids that wait for admission are an eighth of its rows, or at least this.
constexpr int64_t kLeastCandidates = 65536;

}  // namespace

Footprint Footprint::Of(const TableDefinition& definition, int32_t partitions, bool on_gpu) {
  Footprint own{.rows = kernels::Placement{partitions}.RowsPerPartition(definition.most_rows()),
                .row_bytes = BytesPerRow(definition),
                .keyed = definition.keys.has_value()};
  // A hash spreads ids only nearly evenly. Six standard deviations more let a table that refuses
  // take its whole capacity.
  if (definition.may_refuse() && partitions > 1) own.rows += std::lround(6 * std::sqrt(own.rows));
  if (definition.keys && definition.keys->admit_after > 1) {
    own.most_candidates = std::max(own.rows / 8, kLeastCandidates);
  }
  if (!on_gpu || !definition.gpu_budget_bytes) return own;
  const int64_t budget = *definition.gpu_budget_bytes / partitions;
  if (budget < own.rows * own.row_bytes) {
    own.cache_rows = budget / (own.row_bytes + kIndexBytesPerSlot);
  }
  return own;
}

Bytes Footprint::For(int64_t keys, int64_t candidates) const {
  const int64_t held = keyed ? keys : rows;
  const int64_t index = keyed ? (keys + candidates) * kIndexBytesPerSlot : 0;
  if (!cache_rows) return {.device = index + held * row_bytes};
  return {index + std::min(held, *cache_rows) * (row_bytes + kIndexBytesPerSlot), held * row_bytes};
}

int64_t Footprint::most_rows() const { return keyed ? INT32_MAX / 2 : kernels::kMaxRows; }

}  // namespace embedshard
