#include <utility>
#include <vector>

#include "kernels/cuda/bags.cuh"
#include "kernels/cuda/count_bags.cuh"
#include "kernels/cuda/lookup.h"
#include "kernels/cuda/run_sum.cuh"
#include "kernels/cuda/store_sink.cuh"

namespace embedshard::kernels::cuda {
namespace {

// A Source, as run_sum_job.cuh defines it. Ids already lie in the order of their bags.
struct BagSource {
  __device__ uint32_t Key(uint32_t position) const { return bags.BagOf(position); }

  __device__ Term Resolve(uint32_t position) const {
    const uint32_t id = bags.Id(position);
    const uint32_t bag = Key(position);
    if (id == bags.padding) return {zeros, 0, bag};
    return {weights.Row(id), factors.Of(bags, bag, position), bag};
  }

  bool IsPlain(DType dtype) const { return format.aligned && format.dtype == dtype; }

  template <typename Path, int N>
  __device__ void Load(uint32_t /*position*/, const void* row, Place place,
                       Quad (&quads)[N]) const {
    LoadQuads<Reused>(row, Path::Terms(format), place, quads);
  }

  Bags bags;
  IdFactors factors;
  ConstMatrixView weights;
  RowFormat format;
  const void* zeros;  // Read for padding: 0 times an infinity in its row would not be 0.
};

struct EmptyBagsJob {
  int64_t blocks() const { return DivideUp(bags.count, kBlockThreads); }

  Bags bags;
  MatrixView output;
  RowFormat format;
};

// A thread looks at one bag. Its warp then clears those that are empty, one after another.
__global__ void ClearEmptyBagsKernel(JobList<EmptyBagsJob> list) {
  const auto [job, block] = list.FindShared();
  const uint32_t bag = block * kBlockThreads + threadIdx.x;
  const Place place{threadIdx.x % kWarpSize, kWarpSize, static_cast<uint32_t>(job.output.cols)};
  unsigned empty = __ballot_sync(kWholeWarp, bag < job.bags.count && job.bags.Length(bag) == 0);
  for (; empty != 0; empty &= empty - 1) {
    void* const row = job.output.Row(bag - place.lane + __ffs(empty) - 1);
    for (int quad = 0; place.Has(quad); ++quad) StoreQuad(row, job.format, place, quad, {});
  }
}

}  // namespace

absl::Status PoolLongBags(std::span<const FeatureLookup> lookups, Scratch& scratch, Queue& queue) {
  if (lookups.empty()) return absl::OkStatus();
  size_t counts = 0;
  bool padded = false;
  for (const auto& [feature, table, output] : lookups) {
    const Bags bags(feature, table);
    if (IdFactors(feature).NeedsCounts(bags)) counts += bags.count;
    padded |= bags.padding != kNoRow;
  }
  Layout layout;
  const auto zeros = layout.Add<float>(kMaxDim);
  const auto count_array = layout.Add<int32_t>(counts);
  ES_ASSIGN_OR_RETURN(std::byte * memory, scratch.Reserve(layout.bytes()));
  if (padded) {
    ES_RETURN_IF_ERROR(
        ToStatus(cudaMemsetAsync(zeros.In(memory), 0, kMaxDim * sizeof(float), queue.stream()),
                 "clearing a row"));
  }

  std::vector<CountJob> count_jobs;
  std::vector<EmptyBagsJob> empty_jobs;
  std::vector<RunSumJob<BagSource, StoreSink>> sum_jobs;
  int32_t* next_counts = count_array.In(memory);
  for (const auto& [feature, table, output] : lookups) {
    BagSource source{Bags(feature, table), IdFactors(feature), table.weights,
                     RowFormat::Of(table.weights), zeros.In(memory)};
    if (source.factors.NeedsCounts(source.bags)) {
      count_jobs.push_back({source.bags, next_counts});
      source.factors.mean_counts = std::exchange(next_counts, next_counts + source.bags.count);
    }
    if (feature.lengths.shortest == 0) {
      empty_jobs.push_back({source.bags, output, RowFormat::Of(output)});
    }
    sum_jobs.push_back({.source = source,
                        .sink = StoreSink(output, kNoRow),
                        .terms = source.bags.id_count,
                        .dim = static_cast<uint32_t>(output.cols)});
  }
  ES_RETURN_IF_ERROR(CountBags(count_jobs, queue));
  ES_RETURN_IF_ERROR(LaunchJobs(ClearEmptyBagsKernel, empty_jobs, "clearing empty bags", queue));
  return RunSum<PlainPath<DType::kFloat32, DType::kFloat32>>(std::move(sum_jobs), queue);
}

}  // namespace embedshard::kernels::cuda
