// One pass of a radix sort within a block: where each key of a tile goes, in a stable order by one
// digit.
#pragma once

#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/runtime/segments.cuh"

namespace embedshard::kernels::cuda {

// Wide digits save passes. The counters of one more bit would not fit shared memory.
inline constexpr int kMostDigitBits = 11;
inline constexpr int kFewestDigitBits = 5;
inline constexpr int kMostBins = 1 << kMostDigitBits;

// A thread works on this many keys together, so a warp takes a multiple of kTileGrain.
inline constexpr int kKeysTogether = 4;
inline constexpr int kTileGrain = kKeysTogether * kWarpSize;

struct Digit {
  // The narrowest first digit that covers `key_bits` in as few passes as `most_bits` allows.
  static Digit First(uint32_t key_bits, uint32_t most_bits) {
    const int64_t passes = std::max<int64_t>(DivideUp(key_bits, most_bits), 1);
    return {0,
            static_cast<uint32_t>(std::max<int64_t>(DivideUp(key_bits, passes), kFewestDigitBits))};
  }

  __host__ __device__ Digit Next() const { return {shift + bits, bits}; }
  __host__ __device__ uint32_t bins() const { return 1U << bits; }
  __device__ uint32_t Of(uint32_t key) const { return key >> shift & (bins() - 1); }

  uint32_t shift;
  uint32_t bits;
};

// Each warp takes a stretch of the tile, and its lanes take the keys of that in turn. Past the
// tile's end a key must be kFiller, which comes last in any order.
template <int kThreads, int kItems>
class TileRanker {
 public:
  static constexpr uint32_t kCapacity = kThreads * kItems;
  static constexpr uint32_t kFiller = ~0U;
  static constexpr int kBinsPerThread = kMostBins / kThreads;
  static_assert(kItems % kKeysTogether == 0 && kCapacity < 1 << 16);

  // The shared memory that holds first the counters and then the ranked pairs.
  static constexpr size_t SharedBytes(uint32_t count, uint32_t bins) {
    return std::max(DivideUp(count, kTileGrain) * kTileGrain * sizeof(uint2),
                    kThreads / kWarpSize * bins * sizeof(uint16_t));
  }

  // A 16-bit number for each of a thread's bins, which count from FirstBin.
  struct alignas(2 * kBinsPerThread) Bins {
    __device__ uint32_t operator[](int i) const { return words[i / 2] >> (i % 2 * 16) & 0xFFFFU; }
    __device__ void Add(const Bins& other) {
#pragma unroll
      for (int i = 0; i < kBinsPerThread / 2; ++i) words[i] += other.words[i];
    }

    uint32_t words[kBinsPerThread / 2];
  };
  __device__ static uint32_t FirstBin() { return threadIdx.x * kBinsPerThread; }

  // Where the thread's bins lie in the ranked tile.
  struct Extents {
    Bins starts;
    Bins sizes;
  };

  __device__ explicit TileRanker(uint32_t count)
      : count_(count),
        stretch_((count + kThreads * kKeysTogether - 1) / (kThreads * kKeysTogether) * kTileGrain),
        first_(threadIdx.x / kWarpSize * stretch_),
        taken_(first_ < count ? min(stretch_, count - first_) : 0) {}

  // Calls f(item, its position in the tile) for the thread's items, fillers included.
  template <typename F>
  __device__ __forceinline__ void ForEach(F f) const {
    ForEachGroup([&](int base) {
#pragma unroll
      for (int k = base; k < base + kKeysTogether; ++k) {
        f(k, first_ + k * kWarpSize + threadIdx.x % kWarpSize);
      }
    });
  }

  // The whole block must call it, with `shared` not in use, and may use that again on return.
  __device__ __forceinline__ Extents Rank(const uint32_t (&keys)[kItems], Digit digit, void* shared,
                                          uint32_t (&ranks)[kItems]) const {
    auto* const counters = static_cast<uint16_t*>(shared);
    uint16_t* const own = counters + threadIdx.x / kWarpSize * digit.bins();
    RankInWarp(keys, digit, own, ranks);
    __syncthreads();
    const Extents extents = ScanCounters(counters, digit.bins());
    __syncthreads();
    ForEach([&](int k, uint32_t) { ranks[k] += own[digit.Of(keys[k])]; });
    __syncthreads();
    return extents;
  }

  // The sum of `value` over the threads before this one. A barrier must lie between two calls.
  __device__ static uint32_t SumBefore(uint32_t value) {
    using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    Scan(storage).ExclusiveSum(value, value);
    return value;
  }

 private:
  template <typename F>
  __device__ __forceinline__ void ForEachGroup(F f) const {
#pragma unroll
    for (int base = 0; base < kItems; base += kKeysTogether) {
      if (base * kWarpSize < taken_) f(base);
    }
  }

  // Counts the warp's keys by digit into `own`, and gives each the number of its like before it.
  __device__ __forceinline__ void RankInWarp(const uint32_t (&keys)[kItems], Digit digit,
                                             uint16_t* own, uint32_t (&ranks)[kItems]) const {
    const uint32_t lane = threadIdx.x % kWarpSize;
    for (uint32_t i = lane; taken_ != 0 && i < digit.bins() / 8; i += kWarpSize) {
      reinterpret_cast<uint4*>(own)[i] = {};
    }
    __syncwarp();
    ForEachGroup([&](int base) {
      uint32_t digits[kKeysTogether];
      uint32_t peers[kKeysTogether];  // The lanes with the same digit.
#pragma unroll
      for (int k = 0; k < kKeysTogether; ++k) {
        digits[k] = digit.Of(keys[base + k]);
        peers[k] = kWholeWarp;
      }
      // Hot or small ids often leave a whole group with one digit, and nothing to tell apart.
      const uint32_t first = __shfl_sync(kWholeWarp, digits[0], 0);
      uint32_t differences = 0;
#pragma unroll
      for (const uint32_t each : digits) differences |= each ^ first;
      if (__any_sync(kWholeWarp, differences != 0)) {
#pragma unroll
        for (int bit = 0; bit < kMostDigitBits; ++bit) {
          if (bit >= kFewestDigitBits && bit >= digit.bits) break;
#pragma unroll
          for (int k = 0; k < kKeysTogether; ++k) peers[k] &= LanesThatAgree(digits[k], 1U << bit);
        }
      }
#pragma unroll
      for (int k = 0; k < kKeysTogether; ++k) {
        const uint32_t rank = own[digits[k]] + __popc(peers[k] & ((1U << lane) - 1));
        ranks[base + k] = rank;
        __syncwarp();
        if (peers[k] >> lane == 1) own[digits[k]] = static_cast<uint16_t>(rank + 1);
        __syncwarp();
      }
    });
  }

  // In PTX, because the compiler spends twice the instructions on the same in C++.
  __device__ __forceinline__ static uint32_t LanesThatAgree(uint32_t value, uint32_t bit) {
    uint32_t lanes;
    asm volatile(
        "{ .reg .pred set; and.b32 %0, %1, %2; setp.ne.u32 set, %0, 0;"
        "  vote.sync.ballot.b32 %0, set, 0xffffffff; @!set not.b32 %0, %0; }"
        : "=r"(lanes)
        : "r"(value), "r"(bit));
    return lanes;
  }

  // Turns each warp's count of each digit into the rank of the first such key.
  __device__ __forceinline__ Extents ScanCounters(uint16_t* counters, uint32_t bins) const {
    const uint32_t end = FirstBin() < bins ? count_ : 0;
    const auto for_each_warp = [&](auto f) {
      uint16_t* at = counters + FirstBin();
#pragma unroll 4
      for (uint32_t first = 0; first < end; first += stretch_, at += bins) {
        f(*reinterpret_cast<Bins*>(at));
      }
    };
    Extents extents{};
    for_each_warp([&](const Bins counts) { extents.sizes.Add(counts); });
    uint32_t total = 0;
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) total += extents.sizes[i];
    uint32_t start = SumBefore(total);
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      extents.starts.words[i / 2] |= start << (i % 2 * 16);
      start += extents.sizes[i];
    }
    Bins next = extents.starts;
    for_each_warp([&](Bins& stored) {
      const Bins counts = stored;
      stored = next;
      next.Add(counts);
    });
    return extents;
  }

  uint32_t count_;
  uint32_t stretch_;
  uint32_t first_;
  uint32_t taken_;  // By this warp.
};

}  // namespace embedshard::kernels::cuda
