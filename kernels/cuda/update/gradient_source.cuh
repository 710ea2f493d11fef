// The start of the backward pass: from a plan's sorted pairs to gradient rows, where they lie.
#pragma once

#include <cstdint>

#include "kernels/cuda/sums/bags.cuh"
#include "kernels/cuda/sums/quad.cuh"
#include "kernels/cuda/sums/run_sum_segment.cuh"

namespace embedshard::kernels::cuda {

struct FeatureGradient {
  struct Origin {
    uint32_t bag;
    uint32_t position;  // Meaningful only where terms are positions.
  };

  __device__ Origin OriginOf(uint32_t term) const {
    const uint32_t index = term - first_term;
    if (!term_is_position) return {index, 0};
    return {bag_of_position == nullptr ? index / bags.length : __ldg(bag_of_position + index),
            index};
  }

  const char* rows;
  int64_t row_bytes;
  RowFormat format;
  Bags bags;
  IdFactors factors;
  const uint32_t* bag_of_position;
  const int32_t* row_frequencies;
  const int32_t* argmax;
  uint32_t first_term;
  bool term_is_position;
};

// A run's key is its row's slot. Where a map gives that, the padding row has one that is no slot.
inline constexpr uint32_t kMappedPadding = kNoRow - 1;

inline uint32_t PaddingKey(const TableView& table) {
  return table.map.empty() ? static_cast<uint32_t>(table.padding_row) : kMappedPadding;
}

// A Source, as run_sum_segment.cuh defines it, over all the features of one table.
struct GradientSource {
  __device__ uint32_t RowAt(uint32_t position) const { return __ldcg(keys + position) - first_key; }
  __device__ uint32_t KeyOf(uint32_t row) const {
    if (map.empty()) return row;
    return row == padding ? kMappedPadding : static_cast<uint32_t>(map.SlotOf(row));
  }
  __device__ uint32_t Key(uint32_t position) const { return KeyOf(RowAt(position)); }

  __device__ Term Resolve(uint32_t position) const {
    const uint32_t row = RowAt(position);
    const uint32_t term = __ldcg(terms + position);
    const uint32_t key = KeyOf(row);
    const FeatureGradient& feature = FeatureOf(term);
    // Nobody wants the padding row's sum, so its terms all read one row, which stays in the cache.
    if (row == padding) return {feature.rows, 0, key};
    const auto [bag, id_position] = feature.OriginOf(term);
    float factor = feature.factors.Of(feature.bags, bag, id_position);
    if (feature.row_frequencies != nullptr) {
      factor /= static_cast<float>(__ldg(feature.row_frequencies + row));
    }
    return {feature.rows + bag * feature.row_bytes, factor, key};
  }

  bool IsPlain(DType dtype) const { return uniform && format.aligned && format.dtype == dtype; }

  template <typename Path, int N>
  __device__ __forceinline__ void Load(uint32_t position, const void* row, Place place,
                                       Quad (&quads)[N]) const {
    const RowFormat* row_format = &format;
    const int32_t* winners = nullptr;
    int32_t id_position = 0;
    if (!Path::kPlain && !uniform) {
      const uint32_t term = __ldcg(terms + position);
      const FeatureGradient& feature = FeatureOf(term);
      row_format = &feature.format;
      if (feature.argmax != nullptr) {
        const FeatureGradient::Origin origin = feature.OriginOf(term);
        winners = feature.argmax + uint64_t{origin.bag} * place.dim;
        id_position = static_cast<int32_t>(origin.position);
      }
    }
    LoadQuads<Reused>(row, Path::Terms(*row_format), place, quads);
    if (winners == nullptr) return;
#pragma unroll
    for (int q = 0; q < N; ++q) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (place.Has(q, i) && __ldg(winners + place.Column(q, i)) != id_position) quads[q][i] = 0;
      }
    }
  }

  __device__ const FeatureGradient& FeatureOf(uint32_t term) const {
    if (feature_count == 1) return first_feature;
    uint32_t index = 0;
    for (uint32_t span = feature_count; span > 1; span -= span / 2) {
      if (__ldg(&features[index + span / 2].first_term) <= term) index += span / 2;
    }
    return features[index];
  }

  const uint32_t* keys;
  const uint32_t* terms;
  const FeatureGradient* features;
  FeatureGradient first_feature;  // A copy, which saves most tables a trip to memory.
  RowMap map;
  RowFormat format;
  uint32_t feature_count;
  uint32_t first_key;
  uint32_t padding;
  bool uniform;  // Every gradient has `format`, and no feature pools by max.
};

}  // namespace embedshard::kernels::cuda
