#include <vector>

#include "kernels/cuda/bags.cuh"
#include "kernels/cuda/id_weight_gradients.h"
#include "kernels/cuda/jobs.cuh"
#include "kernels/cuda/quad.cuh"
#include "kernels/cuda/row_group.cuh"

namespace embedshard::kernels::cuda {
namespace {

struct DotJob {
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
__global__ void DotKernel(JobList<DotJob> list) {
  const auto [job, block] = list.FindShared();
  const RowGroup group = RowGroup::InStep(job.lane_bits);
  const uint32_t position = block * (kBlockThreads >> job.lane_bits) + group.index();
  const bool active = position < job.bags.id_count;
  const Place place = group.PlaceIn(static_cast<uint32_t>(job.weights.cols));
  float dot = 0;
  if (active && job.bags.Id(position) != job.bags.padding) {
    const void* row = job.weights.Row(job.bags.Id(position));
    const void* gradient = job.gradient.Row(job.bags.BagOf(position));
    for (int quad = 0; place.Has(quad); ++quad) {
      const Quad w = LoadQuad<Reused>(row, job.weight_format, place, quad);
      const Quad g = LoadQuad<Reused>(gradient, job.gradient_format, place, quad);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) dot = fmaf(w[i], g[i], dot);
    }
  }
  dot = group.Sum(dot);
  if (active && group.lane() == 0) job.results[position] = dot;
}

}  // namespace

absl::Status IdWeightGradients(const Batch& batch, std::span<const ConstMatrixView> gradients,
                               std::span<float* const> results, Queue& queue) {
  std::vector<DotJob> jobs;
  for (size_t f = 0; f < batch.features.size(); ++f) {
    const Feature& feature = batch.features[f];
    if (results[f] == nullptr || feature.pooling != Pooling::kSum) continue;
    const TableView& table = batch.tables[feature.table];
    jobs.push_back({Bags(feature, table), table.weights, gradients[f], RowFormat::Of(table.weights),
                    RowFormat::Of(gradients[f]), results[f],
                    LaneBits(DivideUp(table.weights.cols, kQuad), kWarpSize)});
  }
  return LaunchJobs(DotKernel, jobs, "finding the gradients of id weights", queue);
}

}  // namespace embedshard::kernels::cuda
