#include <algorithm>
#include <map>
#include <vector>

#include "kernels/cuda/lookup/lookup.h"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sums/bags.cuh"
#include "kernels/cuda/sums/quad.cuh"

namespace embedshard::kernels::cuda {
namespace {

// A thread has kQuads quads of each of kRound rows in flight. More would cost registers.
constexpr int kQuads = 2;
constexpr int kRound = 4;

struct PoolSegment {
  int64_t blocks() const {
    return DivideUp(DivideUp(bags.count, bags_per_group), kBlockThreads >> lane_bits) << strip_bits;
  }
  int64_t rounds_per_bag() const {
    return std::max<int64_t>(DivideUp(bags.id_count, int64_t{bags.count} * kRound), 1);
  }
  int64_t bags_per_round() const { return copies ? kRound : 1; }

  Bags bags;
  IdFactors factors;
  const char* weights;
  char* output;
  int64_t output_row_bytes;
  uint32_t row_bytes;
  uint32_t dim;
  uint32_t bags_per_group;
  int32_t lane_bits;
  int32_t strip_bits;  // A row that is wider than a warp is cut into strips, a block for each.
  DType output_type;
  bool copies;  // Each bag is one id, whose row is the output as it is.
};

// Also asks L2 for the rest of the line, which holds the ids of the next rounds.
__device__ uint32_t LoadId(const Bags& bags, uint32_t position) {
  uint32_t id;
  asm("ld.global.nc.L2::128B.u32 %0, [%1];"
      : "=r"(id)
      : "l"(bags.ids + (position << bags.id_shift)));
  return id;
}

// A group of threads takes a few consecutive bags, and sums each in order, kRound ids at a time.
// The groups of a warp keep in step. `kAligned` is true of both the table and the output.
template <DType kType, bool kAligned>
__global__ void __launch_bounds__(kBlockThreads, 4) PoolKernel(SegmentList<PoolSegment> list) {
  constexpr RowFormat kFormat{1, kType, kAligned};
  const auto [segment, block] = list.FindShared();
  const Bags& bags = segment.bags;
  const uint32_t lanes = 1U << segment.lane_bits;
  const uint32_t strip = block & ((1U << segment.strip_bits) - 1);
  const Place place{strip * lanes * kQuads + (threadIdx.x & (lanes - 1)), lanes, segment.dim};
  if (strip * lanes * kQuads * kQuad >= segment.dim) return;

  // A quad past the end of the row reads the row's first quad instead, and is not stored.
  uint32_t columns[kQuads];
#pragma unroll
  for (int q = 0; q < kQuads; ++q) columns[q] = place.Has(q) ? place.Column(q) : 0;

  const uint32_t group = (block >> segment.strip_bits) * (kBlockThreads >> segment.lane_bits) +
                         (threadIdx.x >> segment.lane_bits);
  uint32_t bag = min(group * segment.bags_per_group, bags.count);
  const uint32_t last_bag = min(bag + segment.bags_per_group, bags.count);
  const auto load_row = [&](uint32_t id, Packed(&loaded)[kQuads]) {
    const char* const row = segment.weights + uint64_t{id} * segment.row_bytes;
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      loaded[q] = LoadWhole<Reused>(row + columns[q] * SizeOf(kType), kFormat,
                                    {0, 0, segment.dim - columns[q]}, 0);
    }
  };
  const auto store = [&](uint32_t index, int q, const Quad& quad) {
    StoreQuad(segment.output + index * segment.output_row_bytes, {1, segment.output_type, kAligned},
              place, q, quad);
  };

  // Where there is nothing to add, a round is kRound bags.
  if (segment.copies) {
    for (; bag < last_bag; bag += kRound) {
      uint32_t ids[kRound];
      Packed loaded[kRound][kQuads];
#pragma unroll
      for (int n = 0; n < kRound; ++n) ids[n] = LoadId(bags, min(bag + n, last_bag - 1));
#pragma unroll
      for (int n = 0; n < kRound; ++n) load_row(ids[n], loaded[n]);
#pragma unroll
      for (int n = 0; n < kRound; ++n) {
#pragma unroll
        for (int q = 0; q < kQuads; ++q) {
          if (bag + n < last_bag) store(bag + n, q, Unpack(kFormat, loaded[n][q]));
        }
      }
    }
    return;
  }

  uint32_t position = bags.Begin(bag);
  uint32_t bag_end = bags.Begin(min(bag + 1, last_bag));

  // Each of kRound neighbouring lanes loads one id of a round, a round ahead.
  const auto load_id = [&] {
    const uint32_t mine = position + threadIdx.x % kRound;
    return mine < bags.id_count ? LoadId(bags, mine) : 0;
  };
  uint32_t next_id = load_id();
  uint32_t count = 0;
  Quad sums[kQuads];
  const auto clear = [&] {
#pragma unroll
    for (Quad& sum : sums) sum = {};
    count = 0;
  };
  clear();

  // `whole` is a constant: true when the round has all its ids, and no weights or padding.
  const auto add_round = [&](bool whole) {
    const uint32_t taken = whole ? kRound : min(bag_end - position, kRound);
    bool present[kRound];
    Packed loaded[kRound][kQuads];
#pragma unroll
    for (int n = 0; n < kRound; ++n) {
      const uint32_t id = __shfl_sync(kWholeWarp, next_id, n, kRound);
      present[n] = whole || (n < taken && id != bags.padding);
      if (present[n]) load_row(id, loaded[n]);
    }
    position += taken;
    next_id = load_id();

    const float* const id_weights = whole ? nullptr : segment.factors.weights;
#pragma unroll
    for (int n = 0; n < kRound; ++n) {
      if (!present[n]) continue;
      const float weight = id_weights == nullptr ? 1 : __ldg(id_weights + (position - taken) + n);
#pragma unroll
      for (int q = 0; q < kQuads; ++q) {
        sums[q] = MultiplyAdd(weight, Unpack(kFormat, loaded[n][q]), sums[q]);
      }
      ++count;
    }
  };

  const bool simple = segment.factors.weights == nullptr && bags.padding == kNoRow;
  while (__any_sync(kWholeWarp, bag < last_bag)) {
    if (__all_sync(kWholeWarp, simple && bag_end - position >= kRound)) {
#pragma unroll 1
      do {
        add_round(true);
      } while (__all_sync(kWholeWarp, bag_end - position >= kRound));
    } else {
      add_round(false);
    }
    if (position != bag_end || bag == last_bag) continue;

    if (segment.factors.mean && count != 0) {
      if (segment.factors.mean_counts != nullptr) count = __ldg(segment.factors.mean_counts + bag);
      const float factor = __frcp_rn(static_cast<float>(count));
#pragma unroll
      for (Quad& sum : sums) sum = factor * sum;
    }
#pragma unroll
    for (int q = 0; q < kQuads; ++q) store(bag, q, sums[q]);
    clear();
    if (++bag < last_bag) bag_end = bags.Begin(bag + 1);
  }
}

using Kernel = void (*)(SegmentList<PoolSegment>);

template <bool kAligned>
Kernel KernelFor(DType dtype) {
  if (dtype == DType::kFloat32) return PoolKernel<DType::kFloat32, kAligned>;
  if (dtype == DType::kFloat16) return PoolKernel<DType::kFloat16, kAligned>;
  return PoolKernel<DType::kBFloat16, kAligned>;
}

// Gives each group enough rounds to pay for its start, unless that would leave the GPU part empty.
void ShareOutBags(std::vector<PoolSegment>& segments, int multiprocessors) {
  constexpr int64_t kMostRounds = 8;
  constexpr int64_t kThreadsWanted = 3072;  // For each multiprocessor, over the launch.
  int64_t rounds = 0;
  for (const PoolSegment& segment : segments) {
    rounds += DivideUp(segment.bags.count, segment.bags_per_round()) * segment.rounds_per_bag()
              << (segment.lane_bits + segment.strip_bits);
  }
  const int64_t fair =
      std::clamp<int64_t>(DivideUp(rounds, multiprocessors * kThreadsWanted), 1, kMostRounds);
  for (PoolSegment& segment : segments) {
    segment.bags_per_group = static_cast<uint32_t>(
        segment.copies ? kRound : std::max<int64_t>(fair / segment.rounds_per_bag(), 1));
  }
  // Blocks start in order, and the slowest should not start last.
  std::ranges::stable_sort(segments, std::greater(), &PoolSegment::rounds_per_bag);
}

}  // namespace

absl::Status PoolShortBags(std::span<const FeatureLookup> lookups, Queue& queue) {
  std::map<Kernel, std::vector<PoolSegment>> launches;
  for (const auto& [feature, table, output] : lookups) {
    const DType dtype = table.weights.dtype;
    const bool aligned = RowFormat::Of(table.weights).aligned && RowFormat::Of(output).aligned;
    const int64_t dim = table.weights.cols;
    const int64_t lanes = std::max<int64_t>(DivideUp(dim, kQuads * kQuad), kRound);
    const int lane_bits = LaneBits(lanes, kWarpSize);
    const Bags bags(feature, table);
    const IdFactors factors(feature);
    const bool copies = bags.offsets == nullptr && bags.length == 1 && bags.padding == kNoRow &&
                        factors.weights == nullptr && factors.mean_counts == nullptr;
    launches[aligned ? KernelFor<true>(dtype) : KernelFor<false>(dtype)].push_back(
        {.bags = bags,
         .factors = factors,
         .weights = static_cast<const char*>(table.weights.data),
         .output = static_cast<char*>(output.data),
         .output_row_bytes = output.row_stride * SizeOf(output.dtype),
         .row_bytes = static_cast<uint32_t>(dim * SizeOf(dtype)),
         .dim = static_cast<uint32_t>(dim),
         .bags_per_group = 1,
         .lane_bits = lane_bits,
         .strip_bits = LaneBits(lanes, lanes) - lane_bits,
         .output_type = output.dtype,
         .copies = copies});
  }
  for (auto& [kernel, segments] : launches) {
    ShareOutBags(segments, queue.multiprocessors());
    ES_RETURN_IF_ERROR(LaunchSegments(kernel, segments, "looking rows up", queue));
  }
  return absl::OkStatus();
}

}  // namespace embedshard::kernels::cuda
