#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/cpu/arrays/arrays.h"
#include "kernels/cpu/runtime/rows.h"
#include "kernels/rules/initial_values.h"

namespace embedshard::kernels::cpu {
namespace {

// With the kind a constant, the loop has no branch and vectorizes.
template <Initializer::Kind kKind>
ES_INLINE void DrawRow(const Initializer& init, uint64_t row_key, int64_t dim, float* row) {
  const Initializer known{kKind, init.first, init.second};
  for (uint32_t c = 0; c < static_cast<uint32_t>(dim); ++c)
    row[c] = InitialValue(known, row_key, c);
}

ES_INLINE void InitializeWeights(const TableView& table, const Initializer& init, int64_t slot) {
  using Kind = Initializer::Kind;
  const int64_t dim = table.weights.cols;
  std::array<float, kMaxDim> row;
  const uint64_t key = Derive(table.key, table.ids.IdOf(slot));
  if (init.kind == Kind::kConstant) DrawRow<Kind::kConstant>(init, key, dim, row.data());
  if (init.kind == Kind::kUniform) DrawRow<Kind::kUniform>(init, key, dim, row.data());
  if (init.kind == Kind::kNormal) DrawRow<Kind::kNormal>(init, key, dim, row.data());
  StoreRow(row.data(), dim, table.weights.Row(slot), table.weights.dtype, 1);
}

ES_INLINE void InitializeState(const TableView& table, int64_t slot) {
  const Optimizer& optimizer = table.optimizer;
  const StateShape shape = StateShapeOf(optimizer.kind, table.weights.cols);
  const auto fill = [&](float* state, float value) {
    if (state != nullptr) std::fill_n(state + slot * shape.width, shape.width, value);
  };
  fill(table.state, shape.accumulates ? optimizer.initial_accumulator : 0);
  if (shape.arrays > 1) fill(table.second_state, 0);
}

}  // namespace

void InitializeSlots(std::span<const Initialization> lists, Workspace& workspace) {
  for (const Initialization& list : lists) {
    const int64_t count = list.count();
    const int64_t step = RowsPerTask(list.table.weights.cols);
    workspace.executor.Run((count + step - 1) / step, count * RowWork(list.table.weights.cols),
                           [&](auto /*isa*/, int64_t task) {
                             const int64_t end = std::min((task + 1) * step, count);
                             for (int64_t i = task * step; i < end; ++i) {
                               if (!list.keeps_weights)
                                 InitializeWeights(list.table, list.init, list.Slot(i));
                               InitializeState(list.table, list.Slot(i));
                             }
                           });
  }
}

}  // namespace embedshard::kernels::cpu
