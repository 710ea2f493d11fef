#include <algorithm>
#include <array>
#include <cstdint>

#include "kernels/cpu/runtime/rows.h"
#include "kernels/cpu/update/update.h"

namespace embedshard::kernels::cpu {
namespace {

template <typename Isa>
ES_INLINE void DotRows(const TableView& table, const Feature& feature,
                       const ConstMatrixView& gradient, Slice slice, float* results) {
  const MatrixView& weights = table.weights;
  const int64_t dim = weights.cols;
  const int64_t row_bytes = dim * SizeOf(weights.dtype);
  const int64_t ahead = RowsAhead(row_bytes);
  std::array<float, kMaxDim> bag_gradient;
  std::array<float, kMaxDim> row;
  for (int64_t bag = slice.begin; bag < slice.end; ++bag) {
    LoadRow<Isa>(gradient.Row(bag), gradient.dtype, gradient.col_stride, dim, bag_gradient.data());
    for (int64_t i = feature.offsets[bag]; i < feature.offsets[bag + 1]; ++i) {
      PrefetchRow(weights.Row(feature.ids[std::min(i + ahead, feature.ids.size() - 1)]), row_bytes);
      if (feature.ids[i] == table.padding_row) {
        results[i] = 0;
        continue;
      }
      LoadRow<Isa>(weights.Row(feature.ids[i]), weights.dtype, 1, dim, row.data());
      results[i] = SumColumns(dim, [&](int64_t c) { return row[c] * bag_gradient[c]; });
    }
  }
}

}  // namespace

void IdWeightGradients(const Batch& batch, std::span<const ConstMatrixView> gradients,
                       std::span<float* const> results, Workspace& workspace) {
  Slices& slices = workspace.slices;
  slices.Clear();
  for (int64_t f = 0; f < std::ssize(batch.features); ++f) {
    const Feature& feature = batch.features[f];
    if (feature.pooling == Pooling::kSum && results[f] != nullptr) {
      slices.Add(feature, f, batch.tables[feature.table].weights.cols);
    }
  }
  workspace.executor.Run(slices.size(), slices.work(), [&]<typename Isa>(Isa, int64_t i) {
    const int64_t f = slices[i].feature;
    const Feature& feature = batch.features[f];
    DotRows<Isa>(batch.tables[feature.table], feature, gradients[f], slices[i], results[f]);
  });
}

}  // namespace embedshard::kernels::cpu
