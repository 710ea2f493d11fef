#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "kernels/cuda/lookup/lookup.h"
#include "kernels/cuda/runtime/keep_address.cuh"
#include "kernels/cuda/runtime/segments.cuh"
#include "kernels/cuda/sums/bags.cuh"
#include "kernels/cuda/sums/quad.cuh"

namespace embedshard::kernels::cuda {
namespace {

// A compiled form of the kernel. A thread holds `quads` quads of each of `round` rows at once, and
// `blocks` blocks share a multiprocessor. `aligned` and `paired` are true of the output too.
struct Form {
  DType dtype;
  bool aligned = true;
  bool paired = false;
  int quads = 2;
  int round = 4;
  int blocks = 4;
  int most_rounds = 8;  // That one group of threads is given.
};

// A launch bound above what a multiprocessor holds does not compile.
#if __CUDA_ARCH__ == 750
constexpr int kMostResidentBlocks = 1024 / kBlockThreads;
#else
constexpr int kMostResidentBlocks = 1536 / kBlockThreads;
#endif

// For 16-bit rows that stay so: 16 bytes a load, as for floats.
constexpr Form Paired(DType dtype) {
  return {.dtype = dtype, .paired = true, .quads = 4, .round = 2};
}

// For long bags of narrow rows, whose many small loads want many threads to hide them.
constexpr int64_t kWidestThinRow = 64;
constexpr int64_t kShortestThinBag = 32;
constexpr Form kThin{.dtype = DType::kFloat32, .quads = 1, .blocks = 6, .most_rounds = 36};

struct PoolSegment {
  int64_t blocks() const {
    return DivideUp(DivideUp(bags.count, bags_per_group), kBlockThreads >> lane_bits) << strip_bits;
  }
  int64_t bags_per_round() const { return copies ? round : 1; }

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
  uint8_t round;
  uint8_t rounds_per_bag;  // On average.
};

// A group of threads takes a few consecutive bags, and sums each in order, with kRound rows in
// flight. The groups of a warp keep in step.
template <DType kType, bool kAligned, bool kPaired, int kQuads, int kRound, int kBlocks>
__global__ void __launch_bounds__(kBlockThreads,
                                  kBlocks < kMostResidentBlocks ? kBlocks : kMostResidentBlocks)
    PoolKernel(SegmentList<PoolSegment> list) {
  constexpr RowFormat kFormat{1, kType, kAligned};
  const auto found = list.FindShared();
  const PoolSegment& segment = *KeepAddress(&found.segment);
  const uint32_t block = found.block;
  const Bags& bags = segment.bags;
  const uint32_t lanes = 1U << segment.lane_bits;
  const uint32_t lane = threadIdx.x & (lanes - 1);
  const uint32_t strip = block & ((1U << segment.strip_bits) - 1);
  const Place place{strip * lanes * (kPaired ? kQuads / 2 : kQuads) + lane, lanes, segment.dim,
                    kPaired};
  if (strip * lanes * kQuads * kQuad >= segment.dim) return;

  const uint32_t group = (block >> segment.strip_bits) * (kBlockThreads >> segment.lane_bits) +
                         (threadIdx.x >> segment.lane_bits);
  uint32_t bag = min(group * segment.bags_per_group, bags.count);
  const uint32_t last_bag = min(bag + segment.bags_per_group, bags.count);

  // A quad past the end of the row reads the row's first quad instead, and is not stored.
  uint32_t columns[kQuads];
  const char* firsts[kQuads];
#pragma unroll
  for (int q = 0; q < kQuads; ++q) {
    columns[q] = place.Has(q) ? place.Column(q) : 0;
    firsts[q] = segment.weights + columns[q] * SizeOf(kType);
  }
  const auto load_row = [&](uint32_t id, bool present, Packed(&loaded)[kQuads]) {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const char* const from = firsts[q] + uint64_t{id} * segment.row_bytes;
      const Place rest{0, 0, segment.dim - columns[q]};
      if (kPaired && q % 2 == 1) {
        loaded[q] = {loaded[q - 1].z, loaded[q - 1].w};
      } else if (!present) {
        loaded[q] = {};
      } else if (kPaired) {
        loaded[q] = Reused::Load(reinterpret_cast<const uint4*>(from));
      } else {
        loaded[q] = LoadWhole<Reused>(from, kFormat, rest, 0);
      }
    }
  };
  const auto store = [&](uint32_t index, const Quad(&quads)[kQuads]) {
    char* const row = segment.output + index * segment.output_row_bytes;
    if constexpr (kPaired) {
      StorePairs<kQuads>(row, place, [&](int q) { return RoundToNearest(kType, quads[q]); });
    } else {
#pragma unroll
      for (int q = 0; q < kQuads; ++q)
        StoreQuad(row, {1, segment.output_type, kAligned}, place, q, quads[q]);
    }
  };

  // Where there is nothing to add, a group takes kRound bags.
  if (segment.copies) {
    if (bag == last_bag) return;
    uint32_t ids[kRound];
    Packed loaded[kRound][kQuads];
#pragma unroll
    for (int n = 0; n < kRound; ++n) ids[n] = bags.Id(min(bag + n, last_bag - 1));
#pragma unroll
    for (int n = 0; n < kRound; ++n) load_row(ids[n], true, loaded[n]);
#pragma unroll
    for (int n = 0; n < kRound; ++n) {
      Quad quads[kQuads];
#pragma unroll
      for (int q = 0; q < kQuads; ++q) quads[q] = Unpack(kFormat, loaded[n][q]);
      if (bag + n < last_bag) store(bag + n, quads);
    }
    return;
  }

  // The group reads a bag's ids in chunks, one id in each lane, and a chunk ahead.
  uint32_t position = bags.Begin(bag);
  uint32_t bag_end = bags.Begin(min(bag + 1, last_bag));
  const auto load_id = [&] {
    return position + lane < bags.id_count ? bags.Id(position + lane) : 0;
  };
  uint32_t next_id = load_id();
  uint32_t count = 0;
  Quad sums[kQuads] = {};
  const auto add = [&](float weight, const Packed(&loaded)[kQuads]) {
#pragma unroll
    for (int q = 0; q < kQuads; ++q)
      sums[q] = MultiplyAdd(weight, Unpack(kFormat, loaded[q]), sums[q]);
  };
  const bool simple = segment.factors.weights == nullptr && bags.padding == kNoRow;

  while (__any_sync(kWholeWarp, bag < last_bag)) {
    const uint32_t taken = min(bag_end - position, lanes);
    const uint32_t own_id = next_id;
    position += taken;
    next_id = load_id();
    const auto id_at = [&](uint32_t i) { return __shfl_sync(kWholeWarp, own_id, i, lanes); };

    const uint32_t first_id = id_at(0);
    if (__all_sync(kWholeWarp, simple && (own_id == first_id || lane >= taken))) {
      // A chunk of one id, as in a bag that is filled up with a default, takes one load.
      Packed loaded[kQuads];
      load_row(first_id, taken != 0, loaded);
#pragma unroll 4
      for (uint32_t i = 0; i < taken; ++i) add(1, loaded);
      count += taken;
    } else {
      uint32_t at = 0;
#pragma unroll 1
      for (; __all_sync(kWholeWarp, simple && at + kRound <= taken); at += kRound) {
        Packed loaded[kRound][kQuads];
#pragma unroll
        for (int n = 0; n < kRound; ++n) load_row(id_at(at + n), true, loaded[n]);
#pragma unroll
        for (int n = 0; n < kRound; ++n) add(1, loaded[n]);
      }
      count += at;
#pragma unroll 1
      for (; __any_sync(kWholeWarp, at < taken); at += kRound) {
        bool present[kRound];
        Packed loaded[kRound][kQuads];
#pragma unroll
        for (int n = 0; n < kRound; ++n) {
          const uint32_t id = id_at(at + n);
          present[n] = at + n < taken && id != bags.padding;
          load_row(id, present[n], loaded[n]);
        }
        const float* const weights = segment.factors.weights;
#pragma unroll
        for (int n = 0; n < kRound; ++n) {
          if (!present[n]) continue;
          add(weights == nullptr ? 1 : __ldg(weights + (position - taken + at + n)), loaded[n]);
          ++count;
        }
      }
    }
    if (position != bag_end || bag == last_bag) continue;

    if (segment.factors.mean && count != 0) {
      if (segment.factors.mean_counts != nullptr) count = __ldg(segment.factors.mean_counts + bag);
      const float factor = __frcp_rn(static_cast<float>(count));
#pragma unroll
      for (Quad& sum : sums) sum = factor * sum;
    }
    store(bag, sums);
#pragma unroll
    for (Quad& sum : sums) sum = {};
    count = 0;
    if (++bag < last_bag) bag_end = bags.Begin(bag + 1);
  }
}

struct Kernel {
  bool operator<(const Kernel& other) const { return std::less()(function, other.function); }

  void (*function)(SegmentList<PoolSegment>);
  Form form;
};

template <Form kForm>
Kernel KernelOf() {
  // nvcc cannot give a kernel a struct as a template argument.
  return {
      PoolKernel<kForm.dtype, kForm.aligned, kForm.paired, kForm.quads, kForm.round, kForm.blocks>,
      kForm};
}

template <DType kType>
Kernel KernelFor(const FeatureLookup& lookup, const Bags& bags) {
  const RowFormat table = RowFormat::Of(lookup.table.weights);
  const RowFormat output = RowFormat::Of(lookup.output);
  if (!table.aligned || !output.aligned) return KernelOf<Form{.dtype = kType, .aligned = false}>();
  if constexpr (kType == DType::kFloat32) {
    const bool thin =
        lookup.output.cols <= kWidestThinRow && bags.id_count >= kShortestThinBag * bags.count;
    if (thin) return KernelOf<kThin>();
  } else if (table.paired && output.paired && output.dtype == kType) {
    return KernelOf<Paired(kType)>();
  }
  return KernelOf<Form{kType}>();
}

Kernel KernelFor(const FeatureLookup& lookup, const Bags& bags) {
  const DType dtype = lookup.table.weights.dtype;
  if (dtype == DType::kFloat32) return KernelFor<DType::kFloat32>(lookup, bags);
  if (dtype == DType::kFloat16) return KernelFor<DType::kFloat16>(lookup, bags);
  return KernelFor<DType::kBFloat16>(lookup, bags);
}

// Gives each group enough rounds to pay for its start, unless that would leave the GPU part empty.
void ShareOutBags(std::vector<PoolSegment>& segments, const Form& form, int multiprocessors) {
  constexpr int64_t kThreadsWanted = 3072;  // For each multiprocessor, over the launch.
  int64_t rounds = 0;
  for (const PoolSegment& segment : segments) {
    rounds += DivideUp(segment.bags.count, segment.bags_per_round()) * segment.rounds_per_bag
              << (segment.lane_bits + segment.strip_bits);
  }
  const int64_t fair =
      std::clamp<int64_t>(DivideUp(rounds, multiprocessors * kThreadsWanted), 1, form.most_rounds);
  for (PoolSegment& segment : segments) {
    segment.bags_per_group = static_cast<uint32_t>(
        segment.copies ? segment.round : std::max<int64_t>(fair / segment.rounds_per_bag, 1));
  }
  // Blocks start in order, and the slowest should not start last.
  if (std::ranges::is_sorted(segments, std::greater(), &PoolSegment::rounds_per_bag)) return;
  std::ranges::stable_sort(segments, std::greater(), &PoolSegment::rounds_per_bag);
}

}  // namespace

absl::Status PoolShortBags(std::span<const FeatureLookup> lookups, Queue& queue) {
  std::map<Kernel, std::vector<PoolSegment>> launches;
  for (const FeatureLookup& lookup : lookups) {
    const auto& [feature, table, output] = lookup;
    const Bags bags(feature, table);
    const Kernel kernel = KernelFor(lookup, bags);
    const Form& form = kernel.form;
    const int64_t dim = table.weights.cols;
    const int64_t lanes = std::max<int64_t>(DivideUp(dim, form.quads * kQuad), form.round);
    const int lane_bits = LaneBits(lanes, kWarpSize);
    const IdFactors factors(feature);
    const bool copies = bags.offsets == nullptr && bags.length == 1 && bags.padding == kNoRow &&
                        factors.weights == nullptr && factors.mean_counts == nullptr;
    const int64_t rounds = DivideUp(bags.id_count, int64_t{bags.count} * form.round);
    std::vector<PoolSegment>& segments = launches[kernel];
    segments.reserve(lookups.size());
    segments.push_back({.bags = bags,
                        .factors = factors,
                        .weights = static_cast<const char*>(table.weights.data),
                        .output = static_cast<char*>(output.data),
                        .output_row_bytes = output.row_stride * SizeOf(output.dtype),
                        .row_bytes = static_cast<uint32_t>(dim * SizeOf(form.dtype)),
                        .dim = static_cast<uint32_t>(dim),
                        .bags_per_group = 1,
                        .lane_bits = lane_bits,
                        .strip_bits = LaneBits(lanes, lanes) - lane_bits,
                        .output_type = output.dtype,
                        .copies = copies,
                        .round = static_cast<uint8_t>(form.round),
                        .rounds_per_bag = static_cast<uint8_t>(std::max<int64_t>(rounds, 1))});
  }
  for (auto& [kernel, segments] : launches) {
    ShareOutBags(segments, kernel.form, queue.multiprocessors());
    ES_RETURN_IF_ERROR(LaunchSegments(kernel.function, segments, "pooling rows", queue));
  }
  return absl::OkStatus();
}

}  // namespace embedshard::kernels::cuda
