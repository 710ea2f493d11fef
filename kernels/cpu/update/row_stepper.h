// Takes one optimizer step on rows of a table in host memory.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/batch.h"
#include "kernels/cpu/runtime/rows.h"
#include "kernels/cpu/runtime/vectors.h"
#include "kernels/update_rule.h"

namespace embedshard::kernels::cpu {

// The Row of update_rule.h.
struct HostRow {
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
    MapColumns([&](int64_t c) { return f(weights[c], gradient[c], state[c]); });
  }

  template <typename Function>
  ES_INLINE void MapWithMoments(Function f) {
    MapColumns([&](int64_t c) { return f(weights[c], gradient[c], state[c], second_state[c]); });
  }

  float accumulator() const { return *state; }
  void set_accumulator(float value) const { *state = value; }

  template <typename Function>
  ES_INLINE void MapColumns(Function f) {
    // The arrays never overlap, which spares each row a test for it.
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (int64_t c = 0; c < dim; ++c) weights[c] = f(c);
  }

  int64_t dim;
  const float* gradient;
  float* weights;
  float* state;
  float* second_state;
};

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

  template <typename Isa>
  ES_INLINE void Take(int64_t row, const float* gradient) const {
    row = table_.map.SlotOf(row);
    const int64_t dim = table_.weights.cols;
    const DType dtype = table_.weights.dtype;
    void* const stored = table_.weights.Row(row);
    alignas(kCacheLineBytes) std::array<float, kMaxDim> widened;
    HostRow host_row{
        .dim = dim,
        .gradient = gradient,
        .weights = dtype == DType::kFloat32 ? static_cast<float*>(stored) : widened.data(),
        .state = state_.arrays > 0 ? table_.state + row * state_.width : nullptr,
        .second_state = state_.arrays > 1 ? table_.second_state + row * state_.width : nullptr};
    if (dtype != DType::kFloat32) LoadRow<Isa>(stored, dtype, 1, dim, widened.data());
    StepRow(rule_, host_row);
    if (dtype == DType::kFloat16) Round<Float16>(widened.data(), row);
    if (dtype == DType::kBFloat16) Round<BFloat16>(widened.data(), row);
  }

 private:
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
