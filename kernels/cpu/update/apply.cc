// The backward pass. A task sums the rows of one tile and hands each sum to a sink, which steps the
// row or stores the sum. The pieces of hot rows leave partial sums, which a second loop combines.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "base/status_macros.h"
#include "kernels/cpu/update/row_stepper.h"
#include "kernels/cpu/update/tile_sums.h"
#include "kernels/cpu/update/update.h"

namespace embedshard::kernels::cpu {
namespace {

// Where sums go: into optimizer steps if there are `steps`, and otherwise into `sums`.
struct Destination {
  std::span<const TableStep> steps;
  std::span<const UpdateRule> rules;
  std::span<const MatrixView> sums;
};

// One task's way to one table's destination.
class Sink {
 public:
  Sink(const Batch& batch, const Destination& to, int32_t table)
      : steps_(!to.steps.empty()),
        stepper_(batch.tables[table], steps_ ? to.rules[table] : UpdateRule()),
        sums_(steps_ ? MatrixView() : to.sums[table]),
        step_(steps_ ? to.steps[table] : TableStep()) {}

  ES_INLINE void Prefetch(int64_t row) const {
    if (steps_) stepper_.Prefetch(row);
  }

  template <typename Isa>
  ES_INLINE void Take(int64_t row, const float* sum) const {
    if (steps_) {
      if (!stepper_.Take<Isa>(row, sum)) Add(step_.non_finite_rows, 1);
    } else {
      StoreRow(sum, sums_.cols, sums_.Row(row), sums_.dtype, 1);
    }
  }

  void Count(uint64_t rows) const { Add(step_.rows_updated, rows); }

 private:
  static void Add(uint64_t* counter, uint64_t rows) {  // NOLINT(readability-non-const-parameter)
    if (counter != nullptr) std::atomic_ref(*counter) += rows;
  }

  bool steps_;
  RowStepper stepper_;
  MatrixView sums_;
  TableStep step_;
};

// Writes where each run of equal keys starts, then `size`, and returns the number of runs.
ES_INLINE int64_t FindRuns(const Pair* pairs, int64_t size, int32_t* starts) {
  starts[0] = 0;
  int64_t runs = 1;
  for (int32_t i = 1; i < size; ++i) {
    starts[runs] = i;
    runs += pairs[i].key != pairs[i - 1].key ? 1 : 0;
  }
  starts[runs] = static_cast<int32_t>(size);
  return runs;
}

template <typename Isa>
ES_INLINE void SumTile(const Batch& batch, const CpuPlan& plan,
                       std::span<const ConstMatrixView> gradients, const Tile& tile,
                       const Destination& to, float* partials) {
  const TableView& table = batch.tables[tile.table];
  const Pair* const pairs = plan.pairs() + tile.begin;
  std::array<int32_t, 2 * kPieceIds + 1> starts;
  const int64_t runs = FindRuns(pairs, tile.end - tile.begin, starts.data());
  const auto row_of = [&](int64_t run) -> int64_t { return pairs[starts[run]].key; };

  const Sink sink(batch, to, tile.table);
  const bool whole_rows = tile.partial == Tile::kWholeRows;
  const int64_t ahead = RowsAhead(2 * table.weights.cols * SizeOf(table.weights.dtype));
  for (int64_t run = 0; whole_rows && run < std::min(ahead, runs); ++run) {
    sink.Prefetch(row_of(run));
  }

  const TileSums sums(batch, plan, gradients, tile);
  alignas(kCacheLineBytes) std::array<float, kMaxDim> sum;
  uint64_t taken = 0;
  for (int64_t run = 0; run < runs; ++run) {
    if (run + ahead < runs) sink.Prefetch(row_of(run + ahead));
    if (row_of(run) == table.padding_row) continue;
    sums.Sum<Isa>(starts[run], starts[run + 1], sum.data());
    if (!whole_rows) {
      std::copy_n(sum.begin(), table.weights.cols, partials + tile.partial);
      return;
    }
    sink.Take<Isa>(row_of(run), sum.data());
    ++taken;
  }
  sink.Count(taken);
}

template <typename Isa>
ES_INLINE void CombinePieces(const Batch& batch, const HotRow& hot, const float* partials,
                             const Destination& to) {
  const int64_t dim = batch.tables[hot.table].weights.cols;
  std::array<double, kMaxDim> total;
  std::fill_n(total.begin(), dim, 0.0);
  for (int64_t piece = 0; piece < hot.pieces; ++piece) {
    const float* const partial = partials + hot.first_partial + piece * dim;
    for (int64_t c = 0; c < dim; ++c) total[c] += partial[c];
  }
  std::array<float, kMaxDim> sum;
  for (int64_t c = 0; c < dim; ++c) sum[c] = static_cast<float>(total[c]);
  const Sink sink(batch, to, hot.table);
  sink.Take<Isa>(hot.row, sum.data());
  sink.Count(1);
}

absl::Status Backward(const Batch& batch, const CpuPlan& plan,
                      std::span<const ConstMatrixView> gradients, const Destination& to,
                      Workspace& workspace) {
  ES_RETURN_IF_ERROR(workspace.scratch.Reserve(plan.partial_floats * sizeof(float)));
  auto* const partials = workspace.scratch.data<float>();
  Executor& executor = workspace.executor;
  executor.Run(std::ssize(plan.tiles), plan.work, [&]<typename Isa>(Isa, int64_t i) {
    SumTile<Isa>(batch, plan, gradients, plan.tiles[i], to, partials);
  });
  executor.Run(std::ssize(plan.hot_rows), plan.partial_floats, [&]<typename Isa>(Isa, int64_t i) {
    CombinePieces<Isa>(batch, plan.hot_rows[i], partials, to);
  });
  return absl::OkStatus();
}

}  // namespace

absl::Status Apply(const Batch& batch, const CpuPlan& plan,
                   std::span<const ConstMatrixView> gradients, std::span<const TableStep> steps,
                   Workspace& workspace) {
  workspace.rules.clear();
  for (size_t t = 0; t < batch.tables.size(); ++t) {
    workspace.rules.emplace_back(batch.tables[t], steps[t]);
  }
  return Backward(batch, plan, gradients, {.steps = steps, .rules = workspace.rules}, workspace);
}

absl::Status SumGradients(const Batch& batch, const CpuPlan& plan,
                          std::span<const ConstMatrixView> gradients,
                          std::span<const MatrixView> sums, Workspace& workspace) {
  return Backward(batch, plan, gradients, {.sums = sums}, workspace);
}

}  // namespace embedshard::kernels::cpu
