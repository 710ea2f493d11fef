// A feature's ids and bags, as kernels read them.
#pragma once

#include <cstdint>

#include "kernels/batch.h"

namespace embedshard::kernels::cuda {

// No table has this row, and no feature this bag.
inline constexpr uint32_t kNoRow = 0xFFFFFFFFU;
static_assert(kMaxRows <= kNoRow);

// An unpooled feature is one whose bags all hold one id, and which has no padding to leave out.
// Checked ids and offsets fit 32 bits, so only the low word of an int64 is read.
struct Bags {
  Bags() = default;
  Bags(const Feature& feature, const TableView& table)
      : ids(static_cast<const uint32_t*>(feature.ids.data())),
        id_count(static_cast<uint32_t>(feature.ids.size())),
        count(static_cast<uint32_t>(feature.outputs())),
        id_shift(feature.ids.wide()),
        offset_shift(feature.offsets.wide()) {
    if (feature.pooling == Pooling::kNone) return;
    padding = static_cast<uint32_t>(table.padding_row);
    if (feature.lengths.shortest == feature.lengths.longest) {
      length = feature.lengths.longest;
    } else {
      offsets = static_cast<const uint32_t*>(feature.offsets.data());
    }
  }

  __device__ uint32_t Id(uint32_t position) const { return __ldg(ids + (position << id_shift)); }

  __device__ uint32_t Begin(uint32_t bag) const {
    return offsets == nullptr ? bag * length : __ldg(offsets + (bag << offset_shift));
  }

  __device__ uint32_t Length(uint32_t bag) const { return Begin(bag + 1) - Begin(bag); }

  __device__ uint32_t BagOf(uint32_t position) const {
    if (offsets == nullptr) return position / length;
    uint32_t bag = 0;
    for (uint32_t span = count; span > 1; span -= span / 2) {
      if (Begin(bag + span / 2) <= position) bag += span / 2;
    }
    return bag;
  }

  const uint32_t* ids = nullptr;
  const uint32_t* offsets = nullptr;  // Null when every bag has `length` ids.
  uint32_t id_count = 0;
  uint32_t count = 0;
  uint32_t length = 1;
  uint32_t padding = kNoRow;  // The id to leave out of bags.
  uint8_t id_shift = 0;
  uint8_t offset_shift = 0;
};
static_assert(static_cast<uint32_t>(kNoPadding) == kNoRow);

// The factor with which an id enters its bag, and with which it receives the bag's gradient.
struct IdFactors {
  IdFactors() = default;
  explicit IdFactors(const Feature& feature)
      : weights(feature.pooling == Pooling::kSum ? feature.id_weights : nullptr),
        mean_counts(feature.mean_counts),
        mean(feature.pooling == Pooling::kMean) {}

  // True when `mean_counts` must be filled in by CountBags before Of is called.
  bool NeedsCounts(const Bags& bags) const {
    return mean && mean_counts == nullptr && bags.padding != kNoRow;
  }

  // Not for the padding id.
  __device__ float Of(const Bags& bags, uint32_t bag, uint32_t position) const {
    if (!mean) return weights == nullptr ? 1.0F : __ldg(weights + position);
    const uint32_t count = mean_counts == nullptr ? bags.Length(bag) : __ldg(mean_counts + bag);
    return __frcp_rn(static_cast<float>(count));
  }

  const float* weights = nullptr;
  const int32_t* mean_counts = nullptr;
  bool mean = false;
};

}  // namespace embedshard::kernels::cuda
