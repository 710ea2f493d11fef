#include <algorithm>
#include <vector>

#include "kernels/cuda/jobs.cuh"
#include "kernels/cuda/quad.cuh"
#include "kernels/cuda/row_group.cuh"
#include "kernels/cuda/rows.h"
#include "kernels/cuda/status.h"
#include "kernels/initial_values.h"

namespace embedshard::kernels::cuda {
namespace {

// A group of at most a warp takes a row, and a thread four columns at a time.
struct RowGrid {
  static constexpr int kRowsPerGroup = 4;  // At least: they share the cost of finding the job.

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

struct InitializeJob {
  int64_t blocks() const { return grid.blocks; }

  RowGrid grid;
  Initialization list;
};

// Its stores are ordinary ones, not Streamed: they leave the cache as any large write would.
__global__ void InitializeKernel(JobList<InitializeJob> jobs) {
  const auto [job, block] = jobs.FindShared();
  const Initialization& list = job.list;
  const TableView& table = list.table;
  const Initializer init = list.init;
  const Optimizer::Kind kind = table.optimizer.kind;
  const StateShape shape = StateShapeOf(kind, job.grid.dim);
  const float state = kind == Optimizer::Kind::kAdam ? 0 : table.optimizer.initial_accumulator;
  job.grid.ForEach(block, [&](int64_t index, Place place, int quad) {
    const int64_t row = list.Slot(index);
    const uint64_t key = Derive(table.key, table.ids.IdOf(row));
    for (int i = 0; i < kQuad && place.Has(quad, i); ++i) {
      const uint32_t column = place.Column(quad, i);
      StoreElement(table.weights.Row(row), table.weights.dtype, column,
                   InitialValue(init, key, column));
      if (column >= shape.width) continue;
      if (table.state != nullptr) table.state[row * shape.width + column] = state;
      if (table.second_state != nullptr && shape.arrays == 2) {
        table.second_state[row * shape.width + column] = 0;
      }
    }
  });
}

struct CopyJob {
  int64_t blocks() const { return grid.blocks; }

  RowGrid grid;
  RowCopy copy;
  RowFormat from;
  RowFormat to;
};

__global__ void CopyRowsKernel(JobList<CopyJob> list) {
  const auto [job, block] = list.FindShared();
  const RowCopy& copy = job.copy;
  const RowFormat from = job.from;
  const RowFormat to = job.to;
  job.grid.ForEach(block, [&](int64_t i, Place place, int quad) {
    void* const target = copy.to.Row(copy.to_rows.empty() ? i : copy.to_rows[i]);
    const void* source = copy.from.Row(copy.from_rows.empty() ? i : copy.from_rows[i]);
    Quad values = LoadQuad<Reused>(source, from, place, quad);
    if (copy.add) values = values + LoadQuad<Streamed>(target, to, place, quad);
    StoreQuad(target, to, place, quad, values);
  });
}

}  // namespace

absl::Status InitializeSlots(std::span<const Initialization> lists, Queue& queue) {
  std::vector<InitializeJob> jobs;
  for (const Initialization& list : lists) {
    if (list.count() > 0) jobs.push_back({RowGrid(list.count(), list.table.weights.cols), list});
  }
  return LaunchJobs(InitializeKernel, jobs, "initializing rows", queue);
}

absl::Status CopyRows(std::span<const RowCopy> copies, Queue& queue) {
  std::vector<CopyJob> jobs;
  for (const RowCopy& copy : copies) {
    if (copy.count() == 0 || copy.to.cols == 0) continue;
    jobs.push_back({RowGrid(copy.count(), copy.to.cols), copy, RowFormat::Of(copy.from),
                    RowFormat::Of(copy.to)});
  }
  return LaunchJobs(CopyRowsKernel, jobs, "copying rows", queue);
}

}  // namespace embedshard::kernels::cuda
