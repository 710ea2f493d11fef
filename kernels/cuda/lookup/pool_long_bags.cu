#include <utility>
#include <vector>

#include "kernels/cuda/lookup/lookup.h"
#include "kernels/cuda/sums/bags.cuh"
#include "kernels/cuda/sums/count_bags.cuh"
#include "kernels/cuda/sums/run_sum.cuh"
#include "kernels/cuda/sums/store_sink.cuh"

namespace embedshard::kernels::cuda {
namespace {

// A Source, as run_sum_segment.cuh defines it. Ids already lie in the order of their bags.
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

struct EmptyBagsSegment {
  int64_t blocks() const { return DivideUp(bags.count, kBlockThreads); }

  Bags bags;
  MatrixView output;
  RowFormat format;
};

// A thread looks at one bag. Its warp then clears those that are empty, one after another.
__global__ void ClearEmptyBagsKernel(SegmentList<EmptyBagsSegment> list) {
  const auto [segment, block] = list.FindShared();
  const uint32_t bag = block * kBlockThreads + threadIdx.x;
  const Place place{threadIdx.x % kWarpSize, kWarpSize, static_cast<uint32_t>(segment.output.cols)};
  unsigned empty =
      __ballot_sync(kWholeWarp, bag < segment.bags.count && segment.bags.Length(bag) == 0);
  for (; empty != 0; empty &= empty - 1) {
    void* const row = segment.output.Row(bag - place.lane + __ffs(empty) - 1);
    for (int quad = 0; place.Has(quad); ++quad) StoreQuad(row, segment.format, place, quad, {});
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

  std::vector<CountSegment> count_segments;
  std::vector<EmptyBagsSegment> empty_segments;
  std::vector<RunSumSegment<BagSource, StoreSink>> sum_segments;
  int32_t* next_counts = count_array.In(memory);
  for (const auto& [feature, table, output] : lookups) {
    BagSource source{Bags(feature, table), IdFactors(feature), table.weights,
                     RowFormat::Of(table.weights), zeros.In(memory)};
    if (source.factors.NeedsCounts(source.bags)) {
      count_segments.push_back({source.bags, next_counts});
      source.factors.mean_counts = std::exchange(next_counts, next_counts + source.bags.count);
    }
    if (feature.lengths.shortest == 0) {
      empty_segments.push_back({source.bags, output, RowFormat::Of(output)});
    }
    sum_segments.push_back({.source = source,
                            .sink = StoreSink(output, kNoRow),
                            .terms = source.bags.id_count,
                            .dim = static_cast<uint32_t>(output.cols)});
  }
  ES_RETURN_IF_ERROR(CountBags(count_segments, queue));
  ES_RETURN_IF_ERROR(
      LaunchSegments(ClearEmptyBagsKernel, empty_segments, "clearing empty bags", queue));
  return RunSum<PlainPath<DType::kFloat32, DType::kFloat32>>(std::move(sum_segments), queue);
}

}  // namespace embedshard::kernels::cuda
