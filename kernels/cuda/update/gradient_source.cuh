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
  __device__ Entry At(uint32_t position) const {
    const uint2 pair = __ldcg(pairs + position);
    return {pair.x, pair.y};
  }
  __device__ uint32_t RunBefore(uint32_t position, Entry /*entry*/) const {
    return position == 0 ? kNoRow : __ldcg(&pairs[position - 1].x);
  }
  __device__ uint32_t KeyOf(uint32_t row) const {
    if (map.empty()) return row;
    return row == padding ? kMappedPadding : static_cast<uint32_t>(map.SlotOf(row));
  }

  __device__ Term Resolve(Entry entry) const {
    const auto [row, term] = entry;
    if (row == padding) return {};  // Nobody wants its sum.
    const FeatureGradient& feature = FeatureOf(term);
    const auto [bag, id_position] = feature.OriginOf(term);
    float factor = feature.factors.Of(feature.bags, bag, id_position);
    if (feature.row_frequencies != nullptr) {
      factor /= static_cast<float>(__ldg(feature.row_frequencies + row));
    }
    return {feature.rows + bag * feature.row_bytes, factor, term};
  }

  bool Fits(const RowFormat& other) const { return uniform && format.Fits(other); }

  template <typename Path>
  __device__ __forceinline__ void Load(const Term& term, Place place,
                                       Packed (&packed)[Path::kQuads]) const {
    const RowFormat* row_format = &format;
    const int32_t* winners = nullptr;
    int32_t id_position = 0;
    if (!Path::kPlain && !uniform) {
      const FeatureGradient& feature = FeatureOf(term.origin);
      row_format = &feature.format;
      if (feature.argmax != nullptr) {
        const FeatureGradient::Origin origin = feature.OriginOf(term.origin);
        winners = feature.argmax + uint64_t{origin.bag} * place.dim;
        id_position = static_cast<int32_t>(origin.position);
      }
    }
    LoadTerm<Path>(term.row, *row_format, place, packed);
    if (winners == nullptr) return;
#pragma unroll
    for (int q = 0; q < Path::kQuads; ++q) {
      const auto won = [&](int i, uint32_t bits) {
        return place.Has(q, i) && __ldg(winners + place.Column(q, i)) == id_position ? bits : 0;
      };
      packed[q] = {won(0, packed[q].x), won(1, packed[q].y), won(2, packed[q].z),
                   won(3, packed[q].w)};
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

  const uint2* pairs;
  const FeatureGradient* features;
  FeatureGradient first_feature;  // A copy, which saves most tables a trip to memory.
  RowMap map;
  RowFormat format;
  uint32_t feature_count;
  uint32_t padding;
  bool uniform;  // Every gradient has `format`, and no feature pools by max.
};

}  // namespace embedshard::kernels::cuda
