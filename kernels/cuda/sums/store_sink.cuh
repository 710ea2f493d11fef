#pragma once

#include <cstdint>

#include "kernels/cuda/sums/quad.cuh"
#include "kernels/cuda/sums/row_group.cuh"
#include "kernels/cuda/sums/run_sum_segment.cuh"

namespace embedshard::kernels::cuda {

// A Sink, as run_sum_segment.cuh defines it, that stores each sum in the row that its key names.
class StoreSink {
 public:
  StoreSink(const MatrixView& matrix, uint32_t unwanted_key)
      : matrix_(matrix), format_(RowFormat::Of(matrix)), unwanted_key_(unwanted_key) {}

  bool Fits(const RowFormat& format, bool /*column_state*/) const { return format_.Fits(format); }
  int quads_per_thread() const { return kManyQuads; }
  __device__ bool Wants(uint32_t key) const { return key != unwanted_key_; }
  __device__ void Count(int /*runs*/) const {}
  __device__ void Prefetch(uint32_t /*key*/, Place /*place*/) const {}

  struct Fetched {};
  template <typename Path>
  __device__ Fetched Fetch(uint32_t /*key*/, Place /*place*/) const {
    return {};
  }

  template <typename Path, int N>
  __device__ void Finish(uint32_t key, Fetched /*fetched*/, const Quad (&sums)[N], Place place,
                         const RowGroup& /*group*/) const {
    void* const row = matrix_.Row(key);
#pragma unroll
    for (int q = 0; q < N; ++q) StoreQuad(row, Path::Sums(format_), place, q, sums[q]);
  }

 private:
  MatrixView matrix_;
  RowFormat format_;
  uint32_t unwanted_key_;
};

}  // namespace embedshard::kernels::cuda
