// Sums the gradients of the ids in one tile of a plan.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "kernels/batch.h"
#include "kernels/cpu/lookup/sum_rows.h"
#include "kernels/cpu/runtime/rows.h"
#include "kernels/cpu/update/plan.h"

namespace embedshard::kernels::cpu {

// Turns the tile's pairs into addresses and factors once, and serves as the Terms of sum_rows.h.
// Indices count from the tile's start.
class TileSums {
 public:
  TileSums(const Batch& batch, const CpuPlan& plan, std::span<const ConstMatrixView> gradients,
           const Tile& tile)
      : features_(batch.features),
        gradients_(gradients),
        sources_(plan.SourcesOf(tile.table)),
        pairs_(plan.pairs() + tile.begin),
        dim_(batch.tables[tile.table].weights.cols),
        dtype_(gradients[sources_[0].feature].dtype),
        ahead_(RowsAhead(dim_ * SizeOf(dtype_))) {
    for (const Source& source : sources_) {
      const ConstMatrixView& gradient = gradients[source.feature];
      plain_ = plain_ && gradient.dtype == dtype_ && gradient.col_stride == 1 &&
               features_[source.feature].pooling != Pooling::kMax;
    }
    const int64_t size = tile.end - tile.begin;
    if (sources_.size() == 1) {
      Decode(sources_[0], 0, size);
    } else {
      for (int64_t i = 0; i < size; ++i) Decode(SourceOf(i), i, i + 1);
    }
    std::fill_n(rows_.begin() + size, ahead_, rows_[size - 1]);
    if (!plain_) return;
    for (int64_t i = 0; i < ahead_; ++i) PrefetchRow(rows_[i], dim_ * SizeOf(dtype_));
  }

  // out[0 : dim] = the sum of the gradients of ids [begin, end).
  template <typename Isa>
  ES_INLINE void Sum(int64_t begin, int64_t end, float* out) const {
    SumInLevels(begin, end, dim_, out, [&](int64_t first, int64_t last) ES_INLINE_LAMBDA {
      if (plain_) {
        WithDType(dtype_, [&](auto type) ES_INLINE_LAMBDA {
          SumFlat<Isa, type()>(*this, first, last, dim_, out);
        });
      } else {
        SumAnyLayout<Isa>(first, last, out);
      }
    });
  }

  const void* Row(int64_t i) const { return rows_[i]; }
  float Scale(int64_t i) const { return scales_[i]; }
  static bool Skips(int64_t /*i*/) { return false; }
  const void* Ahead(int64_t i) const { return rows_[i + ahead_]; }

 private:
  const Source& SourceOf(int64_t i) const {
    return *(std::ranges::upper_bound(sources_, pairs_[i].value, {}, &Source::first_value) - 1);
  }

  void Decode(Source source, int64_t begin, int64_t end) {
    const Feature& feature = features_[source.feature];
    const ConstMatrixView gradient = gradients_[source.feature];
    const bool weighted = source.bags != nullptr && feature.pooling == Pooling::kSum;
    const float* const factors = weighted ? feature.id_weights : source.bag_scales;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t index = pairs_[i].value - source.first_value;
      rows_[i] = gradient.Row(source.bags != nullptr ? source.bags[index] : index);
      scales_[i] = factors != nullptr ? factors[index] : source.scale;
    }
    if (feature.row_frequencies == nullptr) return;
    for (int64_t i = begin; i < end; ++i) {
      scales_[i] /= static_cast<float>(feature.row_frequencies[pairs_[i].key]);
    }
  }

  // Gives the bits of SumFlat, for gradients that are strided, of mixed types, or of a maximum.
  template <typename Isa>
  ES_INLINE void SumAnyLayout(int64_t begin, int64_t end, float* out) const {
    std::array<float, kMaxDim> row;
    std::fill_n(out, dim_, 0.0F);
    for (int64_t i = begin; i < end; ++i) {
      const Source& source = SourceOf(i);
      const Feature& feature = features_[source.feature];
      const ConstMatrixView& gradient = gradients_[source.feature];
      __builtin_prefetch(Ahead(i));
      LoadRow<Isa>(rows_[i], gradient.dtype, gradient.col_stride, dim_, row.data());
      if (feature.pooling == Pooling::kMax) {
        const auto position = static_cast<int32_t>(pairs_[i].value - source.first_value);
        const int32_t* const winners = feature.argmax + source.bags[position] * dim_;
        for (int64_t c = 0; c < dim_; ++c) row[c] = winners[c] == position ? row[c] : 0;
      }
      const float scale = scales_[i];
      for (int64_t c = 0; c < dim_; ++c) out[c] += scale * row[c];
    }
  }

  std::span<const Feature> features_;
  std::span<const ConstMatrixView> gradients_;
  std::span<const Source> sources_;
  const Pair* pairs_;
  int64_t dim_;
  DType dtype_;
  int64_t ahead_;
  bool plain_ = true;  // All gradients are of `dtype_`, with contiguous rows that count in full.
  std::array<const void*, 2 * kPieceIds + kMostRowsAhead> rows_;
  std::array<float, 2 * kPieceIds> scales_;
};

}  // namespace embedshard::kernels::cpu
