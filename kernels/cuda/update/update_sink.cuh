// The end of the backward pass: one optimizer step on a row whose gradient is complete.
#pragma once

#include <cstdint>

#include "kernels/batch.h"
#include "kernels/cuda/sums/quad.cuh"
#include "kernels/cuda/sums/row_group.cuh"
#include "kernels/cuda/update/gradient_source.cuh"
#include "kernels/cuda/update/rounding.cuh"
#include "kernels/rules/update_rule.h"

namespace embedshard::kernels::cuda {

// A Sink, as run_sum_segment.cuh defines it.
class UpdateSink {
 public:
  UpdateSink(const TableView& table, const TableStep& step)
      : weights_(static_cast<char*>(table.weights.data)),
        state_(table.state),
        second_state_(table.second_state),
        rows_updated_(step.rows_updated),
        non_finite_rows_(step.non_finite_rows),
        dim_(static_cast<uint32_t>(table.weights.cols)),
        row_bytes_(dim_ * SizeOf(table.weights.dtype)),
        padding_(PaddingKey(table)),
        rule_(table, step),
        format_(RowFormat::Of(table.weights)),
        ids_(table.ids) {
    const auto aligned = [&](const float* state) {
      return RowFormat::Of({.data = state, .cols = dim_}).aligned;
    };
    state_aligned_ = aligned(state_) && aligned(second_state_);
    const bool rowwise = rule_.kind == Optimizer::Kind::kRowwiseAdagrad;
    column_arrays_ = rowwise ? 0 : static_cast<uint8_t>(StateShapeOf(rule_.kind, dim_).arrays);
  }

  bool Fits(const RowFormat& format, bool column_state) const {
    return format_.Fits(format) && (!HasColumnState() || (column_state && state_aligned_));
  }

  // A row that is read a column at a time, or that has state in each, is better spread thin.
  int quads_per_thread() const {
    const bool heavy =
        dim_ % kQuad != 0 || HasColumnState() || (dim_ <= 64 && format_.dtype == DType::kFloat32);
    return heavy && dim_ <= kBlockThreads * kFewQuads * kQuad ? kFewQuads : kManyQuads;
  }

  __device__ bool Wants(uint32_t row) const { return row != padding_; }

  __device__ void Count(int rows) const { Add(rows_updated_, rows); }

  __device__ void Prefetch(uint32_t row, Place place) const {
    PrefetchRow(WeightsOf(row), row_bytes_, place);
    if (IsRowwise()) PrefetchRow(state_ + row, sizeof(float), place);
  }

  template <int N>
  struct Fetched {
    Packed weights[N];
    Packed first[N];
    Packed second[N];
    float accumulator;
  };

  template <typename Path>
  __device__ __forceinline__ Fetched<Path::kQuads> Fetch(uint32_t row, Place place) const {
    Fetched<Path::kQuads> fetched;
    const auto load = [&](const void* from, const RowFormat& format, bool wanted,
                          Packed(&to)[Path::kQuads]) {
      LoadRow<typename Path::Cache>(from, format, place.If(wanted), to);
    };
    load(WeightsOf(row), Path::Sums(format_), true, fetched.weights);
    fetched.accumulator = IsRowwise() && place.dim != 0 ? __ldcg(state_ + row) : 1;
    if constexpr (Path::kColumnState) {
      load(StateOf(state_, row), StateFormat<Path>(), HasColumnState(), fetched.first);
      load(StateOf(second_state_, row), StateFormat<Path>(), HasSecondState(), fetched.second);
    }
    return fetched;
  }

  template <typename Path, int N>
  __device__ __forceinline__ void Finish(uint32_t row, const Fetched<N>& fetched,
                                         const Quad (&gradient)[N], Place place,
                                         const RowGroup& group) const {
    const RowFormat format = Path::Sums(format_);
    Row<N> values{group, gradient, fetched.accumulator};
#pragma unroll
    for (int q = 0; q < N; ++q) values.w[q] = Unpack(format, fetched.weights[q]);
    if constexpr (Path::kColumnState) {
#pragma unroll
      for (int q = 0; q < N; ++q) {
        values.first[q] = Unpack({}, fetched.first[q]);
        values.second[q] = Unpack({}, fetched.second[q]);
      }
      StepRow(rule_, values);
    } else if (IsRowwise()) {
      StepRowwiseAdagrad(rule_, values);
    } else {
      StepSgd(rule_, values);
    }

    if (group.Any(!values.InRange(rule_.largest_weight) & (place.dim != 0))) {
      if (place.lane == 0 && place.dim != 0) Add(non_finite_rows_, 1);
      place = place.If(false);
    }
    // Every lane has fetched the accumulator by now, but a shuffle alone does not order memory.
    __syncwarp();
    if (place.dim == 0) return;
    if (IsRowwise() && place.lane == 0) __stcg(state_ + row, values.row_state);
    const auto store = [&](void* to, const RowFormat& to_format, const Quad(&quads)[N]) {
#pragma unroll
      for (int q = 0; q < N; ++q)
        StoreElements<typename Path::Cache>(to, to_format, place, q, quads[q].values);
    };
    if constexpr (Path::kColumnState) {
      if (HasColumnState()) store(StateOf(state_, row), StateFormat<Path>(), values.first);
      if (HasSecondState()) store(StateOf(second_state_, row), StateFormat<Path>(), values.second);
    }
    void* const weights = WeightsOf(row);
    if (format.dtype == DType::kFloat32) {
      store(weights, format, values.w);
    } else {
      StoreRounded(weights, format, place, values.w, rule_.RoundingKey(ids_.IdOf(row)));
    }
  }

 private:
  // The Row of update_rule.h. The columns that a thread lacks hold zeros, which add nothing to Sum.
  template <int N>
  struct Row {
    template <typename F>
    __device__ __forceinline__ float Sum(F f) const {
      float sums[N];
#pragma unroll
      for (int q = 0; q < N; ++q) {
        sums[q] = (f(w[q][0], g[q][0]) + f(w[q][1], g[q][1])) +
                  (f(w[q][2], g[q][2]) + f(w[q][3], g[q][3]));
      }
#pragma unroll
      for (int half = N / 2; half > 0; half /= 2) {
#pragma unroll
        for (int q = 0; q < half; ++q) sums[q] += sums[q + half];
      }
      return group.Sum(sums[0]);
    }

    template <typename F>
    __device__ __forceinline__ void Map(F f) {
#pragma unroll
      for (int q = 0; q < N; ++q) {
#pragma unroll
        for (int i = 0; i < kQuad; ++i) w[q][i] = f(w[q][i], g[q][i]);
      }
    }

    template <typename F>
    __device__ __forceinline__ void MapWithState(F f) {
#pragma unroll
      for (int q = 0; q < N; ++q) {
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          w[q][i] = f(w[q][i], g[q][i], first[q][i]);
          finite &= Within(first[q][i]);
        }
      }
    }

    template <typename F>
    __device__ __forceinline__ void MapWithMoments(F f) {
#pragma unroll
      for (int q = 0; q < N; ++q) {
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          w[q][i] = f(w[q][i], g[q][i], first[q][i], second[q][i]);
          finite &= Within(first[q][i]) & Within(second[q][i]);
        }
      }
    }

    __device__ float accumulator() const { return row_state; }
    __device__ void set_accumulator(float value) {
      row_state = value;
      finite &= Within(value);
    }

    // Whether this thread's share of the row may be stored.
    __device__ __forceinline__ bool InRange(float limit) const {
      bool all = finite;
#pragma unroll
      for (int q = 0; q < N; ++q) {
#pragma unroll
        for (int i = 0; i < kQuad; ++i) all &= Within(w[q][i], limit);
      }
      return all;
    }

    const RowGroup& group;
    const Quad (&g)[N];
    float row_state;
    bool finite = true;  // Of the state.
    Quad w[N];
    Quad first[N];
    Quad second[N];
  };

  __device__ static void Add(uint64_t* counter, int rows) {
    if (counter != nullptr && rows != 0) {
      atomicAdd(reinterpret_cast<unsigned long long*>(counter), rows);
    }
  }

  template <typename Path>
  __device__ RowFormat StateFormat() const {
    return {.aligned = Path::kPlain || state_aligned_};
  }

  __device__ bool IsRowwise() const { return rule_.kind == Optimizer::Kind::kRowwiseAdagrad; }
  __host__ __device__ bool HasColumnState() const { return column_arrays_ > 0; }
  __device__ bool HasSecondState() const { return column_arrays_ > 1; }

  __device__ char* WeightsOf(uint32_t row) const { return weights_ + uint64_t{row} * row_bytes_; }
  __device__ float* StateOf(float* state, uint32_t row) const {
    return state + uint64_t{row} * dim_;
  }

  char* weights_;
  float* state_;
  float* second_state_;
  uint64_t* rows_updated_;
  uint64_t* non_finite_rows_;
  uint32_t dim_;
  uint32_t row_bytes_;
  uint32_t padding_;
  UpdateRule rule_;
  RowFormat format_;
  SlotIds ids_;
  bool state_aligned_;
  uint8_t column_arrays_;  // Of state that has a value in each column.
};

}  // namespace embedshard::kernels::cuda
