// Loads and stores of quads: four consecutive columns of a row of any type, held as floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/views.h"

namespace embedshard::kernels::cuda {

inline constexpr int kQuad = 4;

struct alignas(16) Quad {
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  float values[kQuad];
};

__device__ __forceinline__ Quad operator+(const Quad& a, const Quad& b) {
  return {{a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]}};
}

__device__ __forceinline__ Quad operator*(float factor, const Quad& a) {
  return {{factor * a[0], factor * a[1], factor * a[2], factor * a[3]}};
}

// factor * a + b, rounded once.
__device__ __forceinline__ Quad MultiplyAdd(float factor, const Quad& a, const Quad& b) {
  return {{fmaf(factor, a[0], b[0]), fmaf(factor, a[1], b[1]), fmaf(factor, a[2], b[2]),
           fmaf(factor, a[3], b[3])}};
}

// Where a thread's quads lie in a row. The lanes that share a row interleave theirs, so that each
// load is coalesced. Columns from `dim` on load as zeros and are not stored.
struct Place {
  // The same place for an `active` thread, and for any other a place with no columns.
  __device__ Place If(bool active) const { return {lane, lanes, active ? dim : 0, paired}; }

  __device__ uint32_t Index(int quad) const {
    return paired ? 2 * lane + quad % 2 + quad / 2 * 2 * lanes : lane + quad * lanes;
  }
  __device__ uint32_t Column(int quad, int i = 0) const { return Index(quad) * kQuad + i; }
  __device__ bool Has(int quad, int i = 0) const { return Column(quad, i) < dim; }

  uint32_t lane;
  uint32_t lanes;
  uint32_t dim;
  // A constant. The lanes interleave pairs of quads, which in 16 bits take one load each.
  bool paired = false;
};

// How the elements of a matrix's rows lie. Where this is a constant, the branches on it fold away.
struct RowFormat {
  static RowFormat Of(const ConstMatrixView& matrix) {
    const auto made_of = [&](int64_t columns) {
      return matrix.col_stride == 1 && matrix.cols % columns == 0 &&
             matrix.row_stride % columns == 0 &&
             reinterpret_cast<uintptr_t>(matrix.data) % (columns * SizeOf(matrix.dtype)) == 0;
    };
    return {matrix.col_stride, matrix.dtype, made_of(kQuad),
            matrix.dtype != DType::kFloat32 && made_of(2 * kQuad)};
  }

  // Whether code that is compiled for `other` can read and write these rows.
  bool Fits(const RowFormat& other) const {
    return col_stride == other.col_stride && dtype == other.dtype && (aligned || !other.aligned) &&
           (paired || !other.paired);
  }

  int64_t col_stride = 1;
  DType dtype = DType::kFloat32;
  bool aligned = false;  // Every quad is whole, and takes one load.
  bool paired = false;   // So does every pair of quads, which suits a paired Place.
};

// For data that other threads read too, and that the kernel does not write.
struct Reused {
  template <typename T>
  __device__ static T Load(const T* from) {
    return __ldg(from);
  }
};

// For data that is touched once, and so should be the first to leave the cache.
struct Streamed {
  template <typename T>
  __device__ static T Load(const T* from) {
    return __ldcs(from);
  }
  template <typename T>
  __device__ static void Store(T* to, T value) {
    __stcs(to, value);
  }
};

// For data that one thread touches a few times in a row.
struct InL2 {
  template <typename T>
  __device__ static T Load(const T* from) {
    return __ldcg(from);
  }
  template <typename T>
  __device__ static void Store(T* to, T value) {
    __stcg(to, value);
  }
};

// Starts a row on its way to L2, as far as its lanes reach. Unlike a load, it needs no registers.
__device__ __forceinline__ void PrefetchRow(const void* row, uint32_t bytes, Place place) {
  constexpr uint32_t kFetchBytes = 64;  // What L2 reads from memory at a time.
  if (place.lane * kFetchBytes >= bytes) return;
  asm volatile(
      "prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(row) + place.lane * kFetchBytes));
}

// A quad's bits as they were loaded: two elements a word if they are 16-bit and aligned, else one.
// Unpacking is a separate step because it waits for the load.
using Packed = uint4;

// The thread must have the quad's first column.
template <typename Cache>
__device__ __forceinline__ Packed LoadWhole(const void* row, const RowFormat& format, Place place,
                                            int quad) {
  const bool floats = format.dtype == DType::kFloat32;
  if (format.aligned) {
    if (floats) return Cache::Load(static_cast<const uint4*>(row) + place.Index(quad));
    const uint2 halves = Cache::Load(static_cast<const uint2*>(row) + place.Index(quad));
    return {halves.x, halves.y, 0, 0};
  }
  const auto load_each = [&]<typename Bits>(const Bits* from) {
    from += place.Column(quad) * format.col_stride;
    Packed packed{Cache::Load(from), 0, 0, 0};
    if (place.Has(quad, 1)) packed.y = Cache::Load(from + format.col_stride);
    if (place.Has(quad, 2)) packed.z = Cache::Load(from + 2 * format.col_stride);
    if (place.Has(quad, 3)) packed.w = Cache::Load(from + 3 * format.col_stride);
    return packed;
  };
  return floats ? load_each(static_cast<const uint32_t*>(row))
                : load_each(static_cast<const uint16_t*>(row));
}

template <typename Cache>
__device__ __forceinline__ Packed LoadPacked(const void* row, const RowFormat& format, Place place,
                                             int quad) {
  return place.Has(quad) ? LoadWhole<Cache>(row, format, place, quad) : Packed{};
}

__device__ __forceinline__ Quad Unpack(const RowFormat& format, Packed packed) {
  if (format.dtype != DType::kFloat32 && format.aligned) {
    packed = {packed.x, packed.x >> 16, packed.y, packed.y >> 16};
  }
  const auto each = [&](auto widen) {
    return Quad{{widen(packed.x), widen(packed.y), widen(packed.z), widen(packed.w)}};
  };
  if (format.dtype == DType::kFloat32) return each([](uint32_t v) { return __uint_as_float(v); });
  if (format.dtype == DType::kBFloat16) {
    return each([](uint32_t v) { return __uint_as_float(v << 16); });
  }
  return each([](uint32_t v) { return __half2float(__ushort_as_half(static_cast<uint16_t>(v))); });
}

template <typename Cache>
__device__ __forceinline__ Quad LoadQuad(const void* row, const RowFormat& format, Place place,
                                         int quad) {
  return Unpack(format, LoadPacked<Cache>(row, format, place, quad));
}

// Starts the loads of all the thread's quads.
template <typename Cache, int N>
__device__ __forceinline__ void LoadRow(const void* row, const RowFormat& format, Place place,
                                        Packed (&packed)[N]) {
#pragma unroll
  for (int q = 0; q < N; ++q) packed[q] = LoadPacked<Cache>(row, format, place, q);
}

// Stores the 16-bit values that `round(quad)` gives, two in a word.
template <int N, typename Round>
__device__ __forceinline__ void StorePairs(void* row, Place place, Round round) {
#pragma unroll
  for (int q = 0; q + 1 < N; q += 2) {
    const uint2 low = round(q);
    const uint2 high = round(q + 1);
    if (!place.Has(q)) continue;
    Streamed::Store(static_cast<uint4*>(row) + place.lane + q / 2 * place.lanes,
                    {low.x, low.y, high.x, high.y});
  }
}

// Elements of 16 bits only if the row is not aligned.
template <typename Cache = Streamed, typename Element>
__device__ __forceinline__ void StoreElements(void* row, const RowFormat& format, Place place,
                                              int quad, const Element (&values)[kQuad]) {
  if (!place.Has(quad)) return;
  if (!format.aligned) {
    Element* const to = static_cast<Element*>(row) + place.Column(quad) * format.col_stride;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (place.Has(quad, i)) Cache::Store(to + i * format.col_stride, values[i]);
    }
  } else if constexpr (sizeof(Element) == sizeof(float)) {
    Cache::Store(static_cast<float4*>(row) + place.Index(quad),
                 make_float4(values[0], values[1], values[2], values[3]));
  }
}

// Two 16-bit values in each word.
__device__ __forceinline__ uint2 RoundToNearest(DType dtype, const Quad& values) {
  const auto two = [&](int i) -> uint32_t {
    if (dtype == DType::kFloat16) {
      const __half2_raw both = __floats2half2_rn(values[i], values[i + 1]);
      return __byte_perm(both.x, both.y, 0x5410);
    }
    const __nv_bfloat162_raw both = __floats2bfloat162_rn(values[i], values[i + 1]);
    return __byte_perm(both.x, both.y, 0x5410);
  };
  return {two(0), two(2)};
}

// `bits` holds two values in each word.
__device__ __forceinline__ void StoreHalves(void* row, const RowFormat& format, Place place,
                                            int quad, uint2 bits) {
  if (!format.aligned) {
    const uint16_t halves[] = {static_cast<uint16_t>(bits.x), static_cast<uint16_t>(bits.x >> 16),
                               static_cast<uint16_t>(bits.y), static_cast<uint16_t>(bits.y >> 16)};
    StoreElements(row, format, place, quad, halves);
  } else if (place.Has(quad)) {
    Streamed::Store(static_cast<uint2*>(row) + place.Index(quad), bits);
  }
}

// Rounds to nearest.
__device__ __forceinline__ void StoreQuad(void* row, const RowFormat& format, Place place, int quad,
                                          const Quad& values) {
  if (format.dtype == DType::kFloat32) {
    StoreElements(row, format, place, quad, values.values);
  } else {
    StoreHalves(row, format, place, quad, RoundToNearest(format.dtype, values));
  }
}

}  // namespace embedshard::kernels::cuda
