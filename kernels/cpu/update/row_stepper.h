// Takes one optimizer step on rows of a table in host memory.
#pragma once

#include <algorithm>
#include <array>
#include <cfloat>
#include <cstdint>

#include "kernels/batch.h"
#include "kernels/cpu/runtime/rows.h"
#include "kernels/cpu/runtime/vectors.h"
#include "kernels/rules/update_rule.h"

namespace embedshard::kernels::cpu {

// The Row of update_rule.h. It reads the stored row, and writes only its own arrays.
struct HostRow {
  using Columns = std::array<float, kMaxDim>;

  template <typename Function>
  ES_INLINE float Sum(Function f) const {
    return SumColumns(dim, [&](int64_t c) { return f(weights[c], gradient[c]); });
  }

  template <typename Function>
  ES_INLINE void Map(Function f) {
    MapColumns([&](int64_t c) { return f(weights[c], gradient[c]); });
  }

  template <typename Function>
  ES_INLINE void MapWithState(Function f) {
    MapColumns([&](int64_t c) { return f(weights[c], gradient[c], new_state[c] = state[c]); });
  }

  template <typename Function>
  ES_INLINE void MapWithMoments(Function f) {
    MapColumns([&](int64_t c) {
      return f(weights[c], gradient[c], new_state[c] = state[c],
               new_second_state[c] = second_state[c]);
    });
  }

  float accumulator() const { return *state; }
  void set_accumulator(float value) { new_state[0] = value; }

  template <typename Function>
  ES_INLINE void MapColumns(Function f) {
    // No column depends on another, which spares each row a test for overlap.
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (int64_t c = 0; c < dim; ++c) new_weights[c] = f(c);
    weights = new_weights.data();
  }

  alignas(kCacheLineBytes) Columns new_weights;
  Columns new_state;
  Columns new_second_state;
  int64_t dim;
  const float* gradient;
  const float* weights;
  const float* state;
  const float* second_state;
};

// Magnitudes compare as their bits do, with NaNs above all, and a maximum of integers vectorizes.
ES_INLINE bool AllWithin(const float* values, int64_t count, float limit = FLT_MAX) {
  uint32_t largest = 0;
  for (int64_t c = 0; c < count; ++c) {
    largest = std::max(largest, BitsOf(values[c]) & kMagnitudeMask);
  }
  return largest <= BitsOf(limit);
}

class RowStepper {
 public:
  RowStepper(const TableView& table, const UpdateRule& rule)
      : table_(table),
        rule_(rule),
        state_(StateShapeOf(rule.kind, table.weights.cols)),
        row_bytes_(table.weights.cols * SizeOf(table.weights.dtype)) {}

  ES_INLINE void Prefetch(int64_t row) const {
    row = table_.map.SlotOf(row);
    const int64_t state_bytes = state_.width * SizeOf(DType::kFloat32);
    PrefetchRow(table_.weights.Row(row), row_bytes_);
    if (state_.arrays > 0) PrefetchRow(table_.state + row * state_.width, state_bytes);
    if (state_.arrays > 1) PrefetchRow(table_.second_state + row * state_.width, state_bytes);
  }

  // Returns false, having changed nothing, if the row would not stay finite.
  template <typename Isa>
  ES_INLINE bool Take(int64_t row, const float* gradient) const {
    row = table_.map.SlotOf(row);
    const int64_t dim = table_.weights.cols;
    const DType dtype = table_.weights.dtype;
    void* const stored = table_.weights.Row(row);
    const int64_t width = state_.width;
    float* const state = state_.arrays > 0 ? table_.state + row * width : nullptr;
    float* const second_state = state_.arrays > 1 ? table_.second_state + row * width : nullptr;

    HostRow copy;
    float* const weights = copy.new_weights.data();
    copy.dim = dim;
    copy.gradient = gradient;
    copy.weights = dtype == DType::kFloat32 ? static_cast<float*>(stored) : weights;
    copy.state = state;
    copy.second_state = second_state;
    if (dtype != DType::kFloat32) LoadRow<Isa>(stored, dtype, 1, dim, weights);
    StepRow(rule_, copy);
    if (!AllWithin(weights, dim, rule_.largest_weight) ||
        (state != nullptr && !AllWithin(copy.new_state.data(), width)) ||
        (second_state != nullptr && !AllWithin(copy.new_second_state.data(), width))) {
      return false;
    }

    if (state != nullptr) StoreState(copy.new_state.data(), state);
    if (second_state != nullptr) StoreState(copy.new_second_state.data(), second_state);
    if (dtype == DType::kFloat32) CopyRow(weights, row_bytes_, stored);
    if (dtype == DType::kFloat16) Round<Float16>(weights, row);
    if (dtype == DType::kBFloat16) Round<BFloat16>(weights, row);
    return true;
  }

 private:
  ES_INLINE void StoreState(const float* from, float* to) const {
    if (state_.width == 1) {
      *to = *from;
    } else {
      CopyRow(from, state_.width * SizeOf(DType::kFloat32), to);
    }
  }

  template <typename Format>
  ES_INLINE void Round(const float* weights, int64_t row) const {
    const uint64_t key = rule_.RoundingKey(table_.ids.IdOf(row));
    auto* const stored = static_cast<uint16_t*>(table_.weights.Row(row));
    const auto dim = static_cast<uint32_t>(table_.weights.cols);
    for (uint32_t c = 0; c < dim; ++c)
      stored[c] = Format::Stochastic(weights[c], RoundingBits(key, c));
  }

  // Copies, which the compiler knows that a store to a row cannot change.
  TableView table_;
  UpdateRule rule_;
  StateShape state_;
  int64_t row_bytes_;
};

}  // namespace embedshard::kernels::cpu
