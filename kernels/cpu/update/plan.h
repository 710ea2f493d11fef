// A batch's ids, sorted by row within each table and cut into tasks.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cpu/runtime/host_memory.h"
#include "kernels/cpu/runtime/sort.h"
#include "kernels/cpu/runtime/workspace.h"

namespace embedshard::kernels::cpu {

// A row with more ids than this is hot: it is summed in pieces of this length, on any threads. The
// pieces count from the row's first id, so its sum does not depend on the other rows.
inline constexpr int64_t kPieceIds = 1024;

// A feature's part in a plan. Each id makes one pair. Its key is the row, and its value is
// `first_value` plus the index of its output or, where the gradient differs within a bag, of the
// id.
struct Source {
  int32_t feature = 0;
  uint32_t first_value = 0;
  int64_t first_pair = 0;       // Before sorting.
  int32_t* bags = nullptr;      // The bag of each id, if values count the ids of bags.
  float* bag_scales = nullptr;  // The factor of each bag of a mean, if they can differ.
  float scale = 1;              // Otherwise, the factor of all.
};

struct PlannedTable {
  int64_t first_source = 0;
  int64_t source_count = 0;
};

// Sorted pairs [begin, end): whole rows, and at most 2 * kPieceIds pairs, or a piece of a hot row.
struct Tile {
  static constexpr int64_t kWholeRows = -1;

  int32_t table = 0;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t partial = kWholeRows;  // Where a piece's sum goes among the partial sums, in floats.
};

struct HotRow {
  int32_t table = 0;
  uint32_t row = 0;
  int64_t first_partial = 0;  // The sums of its pieces follow each other from here.
  int64_t pieces = 0;
};

struct CpuPlan final : Plan {
  explicit CpuPlan(std::atomic<int64_t>& scratch_bytes) : memory(scratch_bytes) {}

  const Pair* pairs() const { return memory.data<Pair>(); }
  std::span<const Source> SourcesOf(int32_t table) const {
    return std::span(sources).subspan(tables[table].first_source, tables[table].source_count);
  }

  Scratch memory;  // The pairs, table by table, and then the sources' arrays.
  std::vector<PlannedTable> tables;
  std::vector<Source> sources;  // By table, and then in the batch's order.
  std::vector<Tile> tiles;      // The padding row may lie among whole rows, but is never hot.
  std::vector<HotRow> hot_rows;
  int64_t partial_floats = 0;
  int64_t work = 0;  // For Executor::Run.
};

absl::Status MakePlan(const Batch& batch, CpuPlan& plan, Workspace& workspace);

}  // namespace embedshard::kernels::cpu
