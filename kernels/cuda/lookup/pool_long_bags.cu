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
  // The origin is the id or, where each id has a weight of its own, its position.
  __device__ Entry At(uint32_t position) const {
    return {bags.BagOf(position), factors.weights != nullptr ? position : bags.Id(position)};
  }
  __device__ uint32_t RunBefore(uint32_t position, Entry entry) const {
    return bags.Begin(entry.run) < position ? entry.run : kNoRow;
  }
  __device__ uint32_t KeyOf(uint32_t bag) const { return bag; }

  __device__ Term Resolve(Entry entry) const {
    const uint32_t id = factors.weights != nullptr ? bags.Id(entry.origin) : entry.origin;
    if (id == bags.padding) return {};
    return {weights.Row(id), factors.Of(bags, entry.run, entry.origin), entry.origin};
  }

  bool Fits(const RowFormat& other) const { return format.Fits(other); }

  // Padding has no row: 0 times an infinity in its row would not be 0.
  template <typename Path>
  __device__ void Load(const Term& term, Place place, Packed (&packed)[Path::kQuads]) const {
    LoadTerm<Path>(term.row, format, place.If(term.row != nullptr), packed);
  }

  Bags bags;
  IdFactors factors;
  ConstMatrixView weights;
  RowFormat format;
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
  for (const auto& [feature, table, output] : lookups) {
    const Bags bags(feature, table);
    if (IdFactors(feature).NeedsCounts(bags)) counts += bags.count;
  }
  ES_ASSIGN_OR_RETURN(std::byte * memory, scratch.Reserve(counts * sizeof(int32_t)));

  std::vector<CountSegment> count_segments;
  std::vector<EmptyBagsSegment> empty_segments;
  using Segment = RunSumSegment<BagSource, StoreSink>;
  std::vector<Segment> sum_segments;
  auto* next_counts = reinterpret_cast<int32_t*>(memory);
  for (const auto& [feature, table, output] : lookups) {
    BagSource source{Bags(feature, table), IdFactors(feature), table.weights,
                     RowFormat::Of(table.weights)};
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
  ES_ASSIGN_OR_RETURN(Draft<Segment> sums, queue.NewDraft<Segment>(sum_segments.size()));
  for (const Segment& segment : sum_segments) sums.Add([&] { return segment; });
  return RunSum<PlainPath<DType::kFloat32, DType::kFloat32>, GeneralPath<kManyQuads>>(sums, queue);
}

}  // namespace embedshard::kernels::cuda
