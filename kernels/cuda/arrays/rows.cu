#include <algorithm>
#include <vector>

#include "kernels/cuda/arrays/rows.h"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/runtime/status.h"
#include "kernels/cuda/sums/quad.cuh"
#include "kernels/cuda/sums/row_group.cuh"
#include "kernels/rules/initial_values.h"

namespace embedshard::kernels::cuda {
namespace {

// A group of at most a warp takes a row, and a thread four columns at a time.
struct RowGrid {
  static constexpr int kRowsPerGroup = 4;  // At least: they share the cost of finding the segment.

  RowGrid(int64_t row_count, int64_t cols)
      : rows(row_count),
        dim(static_cast<int>(cols)),
        lane_bits(LaneBits(DivideUp(cols, kQuad), kWarpSize)),
        blocks(static_cast<unsigned>(std::min<int64_t>(
            DivideUp(rows << lane_bits, kBlockThreads * kRowsPerGroup), 1 << 14))) {}

  template <typename Visit>
  __device__ void ForEach(uint32_t block, Visit visit) const {
    const Place place = RowGroup::InStep(lane_bits).PlaceIn(dim);
    const int64_t groups = int64_t{blocks} * kBlockThreads >> lane_bits;
    for (int64_t row = (int64_t{block} * kBlockThreads + threadIdx.x) >> lane_bits; row < rows;
         row += groups) {
      for (int quad = 0; place.Has(quad); ++quad) visit(row, place, quad);
    }
  }

  int64_t rows;
  int dim;
  int lane_bits;
  unsigned blocks;
};

struct InitializeSegment {
  int64_t blocks() const { return grid.blocks; }

  RowGrid grid;
  Initialization list;
};

// Its stores are ordinary ones, not Streamed: they leave the cache as any large write would.
__global__ void InitializeKernel(SegmentList<InitializeSegment> segments) {
  const auto [segment, block] = segments.FindShared();
  const Initialization& list = segment.list;
  const TableView& table = list.table;
  const Initializer init = list.init;
  const Optimizer::Kind kind = table.optimizer.kind;
  const StateShape shape = StateShapeOf(kind, segment.grid.dim);
  const float state = shape.accumulates ? table.optimizer.initial_accumulator : 0;
  segment.grid.ForEach(block, [&](int64_t index, Place place, int quad) {
    const int64_t row = list.Slot(index);
    const uint64_t key = Derive(table.key, table.ids.IdOf(row));
    for (int i = 0; i < kQuad && place.Has(quad, i); ++i) {
      const uint32_t column = place.Column(quad, i);
      if (!list.keeps_weights) {
        StoreElement(table.weights.Row(row), table.weights.dtype, column,
                     InitialValue(init, key, column));
      }
      if (column >= shape.width) continue;
      if (table.state != nullptr) table.state[row * shape.width + column] = state;
      if (table.second_state != nullptr && shape.arrays == 2) {
        table.second_state[row * shape.width + column] = 0;
      }
    }
  });
}

struct CopySegment {
  int64_t blocks() const { return grid.blocks; }

  RowGrid grid;
  RowCopy copy;
  RowFormat from;
  RowFormat to;
};

__global__ void CopyRowsKernel(SegmentList<CopySegment> list) {
  const auto [segment, block] = list.FindShared();
  const RowCopy& copy = segment.copy;
  const RowFormat from = segment.from;
  const RowFormat to = segment.to;
  segment.grid.ForEach(block, [&](int64_t i, Place place, int quad) {
    void* const target = copy.to.Row(copy.to_rows.empty() ? i : copy.to_rows[i]);
    const void* source = copy.from.Row(copy.from_rows.empty() ? i : copy.from_rows[i]);
    Quad values = LoadQuad<Reused>(source, from, place, quad);
    if (copy.add) values = values + LoadQuad<Streamed>(target, to, place, quad);
    StoreQuad(target, to, place, quad, values);
  });
}

}  // namespace

absl::Status InitializeSlots(std::span<const Initialization> lists, Queue& queue) {
  std::vector<InitializeSegment> segments;
  for (const Initialization& list : lists) {
    if (list.count() > 0)
      segments.push_back({RowGrid(list.count(), list.table.weights.cols), list});
  }
  return LaunchSegments(InitializeKernel, segments, "initializing rows", queue);
}

absl::Status CopyRows(std::span<const RowCopy> copies, Queue& queue) {
  std::vector<CopySegment> segments;
  for (const RowCopy& copy : copies) {
    if (copy.count() == 0 || copy.to.cols == 0) continue;
    segments.push_back({RowGrid(copy.count(), copy.to.cols), copy, RowFormat::Of(copy.from),
                        RowFormat::Of(copy.to)});
  }
  return LaunchSegments(CopyRowsKernel, segments, "copying rows", queue);
}

}  // namespace embedshard::kernels::cuda
