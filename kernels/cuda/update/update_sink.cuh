// The end of the backward pass: one optimizer step on a row whose gradient is complete.
#pragma once

#include <cstdint>

#include "kernels/batch.h"
#include "kernels/cuda/sums/quad.cuh"
#include "kernels/cuda/sums/row_group.cuh"
#include "kernels/cuda/update/gradient_source.cuh"
#include "kernels/half.h"
#include "kernels/update_rule.h"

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
  }

  // A plain step needs only aligned weights and at most one value of state for each row.
  bool IsPlain(DType dtype) const {
    return format_.aligned && format_.dtype == dtype && !HasColumnState();
  }

  __device__ bool Wants(uint32_t row) const { return row != padding_; }

  __device__ void Count(int rows) const { Add(rows_updated_, rows); }

  // Starts a row's weights on their way to L2. Unlike a load, it needs no registers.
  __device__ void Prefetch(uint32_t row, Place place) const {
    PrefetchRow(WeightsOf(row), row_bytes_, place);
    if (IsRowwise()) PrefetchRow(state_ + row, sizeof(float), place);
  }

  template <int N>
  struct Fetched {
    Packed weights[N];
    float accumulator;
  };

  template <typename Path, int N>
  __device__ __forceinline__ Fetched<N> Fetch(uint32_t row, Place place) const {
    Fetched<N> fetched;
    const void* const weights = WeightsOf(row);
#pragma unroll
    for (int q = 0; q < N; ++q) {
      fetched.weights[q] = LoadPacked<Streamed>(weights, Path::Sums(format_), place, q);
    }
    fetched.accumulator = IsRowwise() && place.dim != 0 ? __ldcg(state_ + row) : 1;
    if (!Path::kPlain && HasColumnState() && place.dim != 0) {
      PrefetchRow(StateOf(state_, row), dim_ * sizeof(float), place);
      if (rule_.kind == Optimizer::Kind::kAdam) {
        PrefetchRow(StateOf(second_state_, row), dim_ * sizeof(float), place);
      }
    }
    return fetched;
  }

  template <typename Path, int N>
  __device__ __forceinline__ void Finish(uint32_t row, const Fetched<N>& fetched,
                                         const Quad (&gradient)[N], Place place,
                                         const RowGroup& group) const {
    const RowFormat format = Path::Sums(format_);
    Row<N> values{*this, group, row, place, gradient, fetched.accumulator};
#pragma unroll
    for (int q = 0; q < N; ++q) values.w[q] = Unpack(format, fetched.weights[q]);
    if (!Path::kPlain) {
      StepRow(rule_, values);
    } else if (IsRowwise()) {
      StepRowwiseAdagrad(rule_, values);
    } else {
      StepSgd(rule_, values);
    }

    if (group.Any(place.dim != 0 && !values.InRange())) {
      if (place.lane == 0 && place.dim != 0) Add(non_finite_rows_, 1);
      place = place.If(false);
    }
    // Every lane has fetched the accumulator by now, but a shuffle alone does not order memory.
    __syncwarp();
    if (place.dim == 0) return;
    if (IsRowwise() && place.lane == 0) __stcg(state_ + row, values.row_state);
    if (!Path::kPlain && HasColumnState()) values.StoreState(state_, values.first);
    if (!Path::kPlain && rule_.kind == Optimizer::Kind::kAdam) {
      values.StoreState(second_state_, values.second);
    }

    void* const weights = WeightsOf(row);
    const auto store_rounded = [&]<typename Half>(Half) {
      const uint64_t key = rule_.RoundingKey(ids_.IdOf(row));
#pragma unroll
      for (int q = 0; q < N; ++q) {
        StoreHalves(weights, format, place, q, values.w[q], [key](float value, uint32_t column) {
          return Half::Stochastic(value, RoundingBits(key, column));
        });
      }
    };
    if (format.dtype == DType::kFloat32) {
#pragma unroll
      for (int q = 0; q < N; ++q) StoreElements(weights, format, place, q, values.w[q].values);
    } else if (format.dtype == DType::kFloat16) {
      store_rounded(Float16());
    } else {
      store_rounded(BFloat16());
    }
  }

 private:
  // The Row of update_rule.h. The columns that a thread lacks hold zeros, which add nothing to Sum.
  template <int N>
  struct Row {
    template <typename F>
    __device__ __forceinline__ float Sum(F f) const {
      float sum = 0;
#pragma unroll
      for (int q = 0; q < N; ++q) {
        sum += (f(w[q][0], g[q][0]) + f(w[q][1], g[q][1])) +
               (f(w[q][2], g[q][2]) + f(w[q][3], g[q][3]));
      }
      return group.Sum(sum);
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
      LoadState(sink.state_, first);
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
      LoadState(sink.state_, first);
      LoadState(sink.second_state_, second);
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
    __device__ __forceinline__ bool InRange() const {
      const float limit = sink.rule_.largest_weight;
      bool all = finite;
#pragma unroll
      for (int q = 0; q < N; ++q) {
#pragma unroll
        for (int i = 0; i < kQuad; ++i) all &= Within(w[q][i], limit);
      }
      return all;
    }

    __device__ __forceinline__ void LoadState(float* state, Quad (&quads)[N]) const {
      LoadQuads<Streamed>(sink.StateOf(state, row), {.aligned = sink.state_aligned_}, place, quads);
    }
    __device__ __forceinline__ void StoreState(float* state, const Quad (&quads)[N]) const {
#pragma unroll
      for (int q = 0; q < N; ++q) {
        StoreQuad(sink.StateOf(state, row), {.aligned = sink.state_aligned_}, place, q, quads[q]);
      }
    }

    const UpdateSink& sink;
    const RowGroup& group;
    uint32_t row;
    Place place;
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

  __device__ static void PrefetchRow(const void* row, uint32_t bytes, Place place) {
    constexpr uint32_t kFetchBytes = 64;  // What L2 reads from memory at a time.
    if (place.lane * kFetchBytes >= bytes) return;
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(row) + place.lane * kFetchBytes));
  }

  __device__ bool IsRowwise() const { return rule_.kind == Optimizer::Kind::kRowwiseAdagrad; }
  __host__ __device__ bool HasColumnState() const {
    return rule_.kind == Optimizer::Kind::kAdagrad || rule_.kind == Optimizer::Kind::kAdam;
  }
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
};

}  // namespace embedshard::kernels::cuda
