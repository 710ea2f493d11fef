#include <vector>

#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sums/bags.cuh"
#include "kernels/cuda/sums/quad.cuh"
#include "kernels/cuda/sums/row_group.cuh"
#include "kernels/cuda/update/id_weight_gradients.h"

namespace embedshard::kernels::cuda {
namespace {

struct DotSegment {
  int64_t blocks() const { return DivideUp(bags.id_count, kBlockThreads >> lane_bits); }

  Bags bags;
  ConstMatrixView weights;
  ConstMatrixView gradient;
  RowFormat weight_format;
  RowFormat gradient_format;
  float* results;
  int32_t lane_bits;
};

// A group of at most a warp takes one id.
__global__ void DotKernel(SegmentList<DotSegment> list) {
  const auto [segment, block] = list.FindShared();
  const RowGroup group = RowGroup::InStep(segment.lane_bits);
  const uint32_t position = block * (kBlockThreads >> segment.lane_bits) + group.index();
  const bool active = position < segment.bags.id_count;
  const Place place = group.PlaceIn(static_cast<uint32_t>(segment.weights.cols));
  float dot = 0;
  if (active && segment.bags.Id(position) != segment.bags.padding) {
    const void* row = segment.weights.Row(segment.bags.Id(position));
    const void* gradient = segment.gradient.Row(segment.bags.BagOf(position));
    for (int quad = 0; place.Has(quad); ++quad) {
      const Quad w = LoadQuad<Reused>(row, segment.weight_format, place, quad);
      const Quad g = LoadQuad<Reused>(gradient, segment.gradient_format, place, quad);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) dot = fmaf(w[i], g[i], dot);
    }
  }
  dot = group.Sum(dot);
  if (active && group.lane() == 0) segment.results[position] = dot;
}

}  // namespace

absl::Status IdWeightGradients(const Batch& batch, std::span<const ConstMatrixView> gradients,
                               std::span<float* const> results, Queue& queue) {
  std::vector<DotSegment> segments;
  for (size_t f = 0; f < batch.features.size(); ++f) {
    const Feature& feature = batch.features[f];
    if (results[f] == nullptr || feature.pooling != Pooling::kSum) continue;
    const TableView& table = batch.tables[feature.table];
    segments.push_back({Bags(feature, table), table.weights, gradients[f],
                        RowFormat::Of(table.weights), RowFormat::Of(gradients[f]), results[f],
                        LaneBits(DivideUp(table.weights.cols, kQuad), kWarpSize)});
  }
  return LaunchSegments(DotKernel, segments, "finding the gradients of id weights", queue);
}

}  // namespace embedshard::kernels::cuda
