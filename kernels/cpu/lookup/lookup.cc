#include "kernels/cpu/lookup/lookup.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>

#include "kernels/cpu/lookup/id_terms.h"
#include "kernels/cpu/lookup/sum_rows.h"
#include "kernels/cpu/runtime/rows.h"

namespace embedshard::kernels::cpu {
namespace {

// Outputs of more than this would leave the caches before their reader came, and push rows out.
constexpr int64_t kLargestCachedOutput = int64_t{16} << 20;

// A feature's output.
struct Output {
  // Writes row `index` from contiguous values of `dtype`.
  template <typename Isa>
  ES_INLINE void Write(int64_t index, const void* values, DType dtype) const {
    if (dtype != matrix.dtype) {
      std::array<float, kMaxDim> row;
      LoadRow<Isa>(values, dtype, 1, matrix.cols, row.data());
      StoreRow(row.data(), matrix.cols, matrix.Row(index), matrix.dtype, 1);
    } else if (streams) {
      StreamRow<Isa>(values, matrix.cols * SizeOf(dtype), matrix.Row(index));
    } else {
      CopyRow(values, matrix.cols * SizeOf(dtype), matrix.Row(index));
    }
  }

  MatrixView matrix;
  bool streams = false;
};

template <typename Isa, typename Terms>
ES_INLINE void Gather(Terms terms, DType dtype, Slice slice, Output out) {
  const auto each_row = [&](const auto& write) ES_INLINE_LAMBDA {
    for (int64_t i = slice.begin; i < slice.end; ++i) {
      PrefetchRow(terms.Ahead(i), terms.row_bytes);
      write(i, terms.Row(i));
    }
  };
  terms.PrefetchIdsAfter(slice.begin, slice.end);
  if (dtype != out.matrix.dtype) {
    each_row([&](int64_t i, const void* row) ES_INLINE_LAMBDA { out.Write<Isa>(i, row, dtype); });
  } else if (out.streams) {
    each_row([&](int64_t i, const void* row)
                 ES_INLINE_LAMBDA { StreamRow<Isa>(row, terms.row_bytes, out.matrix.Row(i)); });
  } else {
    each_row([&](int64_t i, const void* row)
                 ES_INLINE_LAMBDA { CopyRow(row, terms.row_bytes, out.matrix.Row(i)); });
  }
}

template <typename Isa, DType kType, typename Terms>
ES_INLINE void PoolSums(Terms terms, const Feature& feature, Slice slice, Output out) {
  const int64_t dim = out.matrix.cols;
  alignas(kCacheLineBytes) std::array<float, kMaxDim> sum;
  for (int64_t bag = slice.begin; bag < slice.end; ++bag) {
    const int64_t begin = feature.offsets[bag];
    const int64_t end = feature.offsets[bag + 1];
    terms.PrefetchIdsAfter(begin, end);
    SumInLevels(begin, end, dim, sum.data(), [&](int64_t first, int64_t last) ES_INLINE_LAMBDA {
      SumFlat<Isa, kType>(terms, first, last, dim, sum.data());
    });
    if (feature.pooling == Pooling::kMean) {
      const int64_t count = feature.mean_counts != nullptr ? feature.mean_counts[bag]
                                                           : terms.CountUnskipped(begin, end);
      if (count > 1) {
        for (int64_t c = 0; c < dim; ++c) sum[c] /= static_cast<float>(count);
      }
    }
    out.Write<Isa>(bag, sum.data(), DType::kFloat32);
  }
}

template <typename Isa>
ES_INLINE void PoolMaxima(const IdTerms& terms, DType dtype, const Feature& feature, Slice slice,
                          Output out) {
  const int64_t dim = out.matrix.cols;
  std::array<float, kMaxDim> row;
  std::array<float, kMaxDim> best;
  std::array<int32_t, kMaxDim> winner;
  for (int64_t bag = slice.begin; bag < slice.end; ++bag) {
    std::fill_n(best.begin(), dim, 0.0F);
    std::fill_n(winner.begin(), dim, -1);
    const int64_t end = feature.offsets[bag + 1];
    for (int64_t i = feature.offsets[bag]; i < end; ++i) {
      PrefetchRow(terms.Ahead(i), terms.row_bytes);
      if (terms.Skips(i)) continue;
      LoadRow<Isa>(terms.Row(i), dtype, 1, dim, row.data());
      const bool first = winner[0] < 0;
      for (int64_t c = 0; c < dim; ++c) {
        const bool wins = row[c] > best[c] || first;
        best[c] = wins ? row[c] : best[c];
        winner[c] = wins ? static_cast<int32_t>(i) : winner[c];
      }
    }
    out.Write<Isa>(bag, best.data(), DType::kFloat32);
    if (feature.argmax != nullptr) std::copy_n(winner.begin(), dim, feature.argmax + bag * dim);
  }
}

template <typename Isa>
ES_INLINE void LookUpSlice(const TableView& table, const Feature& feature, Slice slice,
                           Output out) {
  const IdTerms terms(table, feature);
  const DType dtype = table.weights.dtype;
  terms.WarmUp(feature.pooling == Pooling::kNone ? slice.begin : feature.offsets[slice.begin]);
  // Each loop is a function of its own, so that it has the registers to itself.
  if (feature.pooling == Pooling::kMax) {
    PoolMaxima<Isa>(terms, dtype, feature, slice, out);
  } else if (feature.pooling == Pooling::kNone) {
    WithFastestTerms(terms, [&](const auto& fastest) {
      Isa::Call([&](Isa) ES_INLINE_LAMBDA { Gather<Isa>(fastest, dtype, slice, out); });
    });
  } else {
    WithFastestTerms(terms, [&](const auto& fastest) {
      WithDType(dtype, [&]<DType kType>(std::integral_constant<DType, kType>) {
        Isa::Call([&](Isa)
                      ES_INLINE_LAMBDA { PoolSums<Isa, kType>(fastest, feature, slice, out); });
      });
    });
  }
  if (out.streams) Isa::EndStreaming();
}

}  // namespace

void Lookup(const Batch& batch, std::span<const MatrixView> outputs, Workspace& workspace) {
  Slices& slices = workspace.slices;
  slices.Clear();
  int64_t output_bytes = 0;
  for (int64_t f = 0; f < std::ssize(batch.features); ++f) {
    const Feature& feature = batch.features[f];
    slices.Add(feature, f, batch.tables[feature.table].weights.cols);
    output_bytes += outputs[f].rows * outputs[f].cols * SizeOf(outputs[f].dtype);
  }
  workspace.executor.Run(slices.size(), slices.work(), [&]<typename Isa>(Isa, int64_t i) {
    const Feature& feature = batch.features[slices[i].feature];
    const MatrixView& matrix = outputs[slices[i].feature];
    const Output out{matrix, output_bytes > kLargestCachedOutput && CanStreamTo(matrix)};
    LookUpSlice<Isa>(batch.tables[feature.table], feature, slices[i], out);
  });
}

}  // namespace embedshard::kernels::cpu
