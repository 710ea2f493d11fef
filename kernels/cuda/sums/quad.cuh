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
  __device__ Place If(bool active) const { return {lane, lanes, active ? dim : 0}; }

  __device__ uint32_t Index(int quad) const { return lane + quad * lanes; }
  __device__ uint32_t Column(int quad, int i = 0) const { return Index(quad) * kQuad + i; }
  __device__ bool Has(int quad, int i = 0) const { return Column(quad, i) < dim; }

  uint32_t lane;
  uint32_t lanes;
  uint32_t dim;
};

// How the elements of a matrix's rows lie. Where this is a constant, the branches on it fold away.
struct RowFormat {
  static RowFormat Of(const ConstMatrixView& matrix) {
    const uintptr_t quad_bytes = kQuad * SizeOf(matrix.dtype);
    return {matrix.col_stride, matrix.dtype,
            matrix.col_stride == 1 && matrix.cols % kQuad == 0 && matrix.row_stride % kQuad == 0 &&
                reinterpret_cast<uintptr_t>(matrix.data) % quad_bytes == 0};
  }

  int64_t col_stride = 1;
  DType dtype = DType::kFloat32;
  bool aligned = false;  // Every quad is whole, and takes one load.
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

// All N loads are in flight before the first is used.
template <typename Cache, int N>
__device__ __forceinline__ void LoadQuads(const void* row, const RowFormat& format, Place place,
                                          Quad (&quads)[N]) {
  Packed packed[N];
#pragma unroll
  for (int q = 0; q < N; ++q) packed[q] = LoadPacked<Cache>(row, format, place, q);
#pragma unroll
  for (int q = 0; q < N; ++q) quads[q] = Unpack(format, packed[q]);
}

template <typename Element>
__device__ __forceinline__ void StoreElements(void* row, const RowFormat& format, Place place,
                                              int quad, const Element (&values)[kQuad]) {
  if (!place.Has(quad)) return;
  if (!format.aligned) {
    Element* const to = static_cast<Element*>(row) + place.Column(quad) * format.col_stride;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (place.Has(quad, i)) Streamed::Store(to + i * format.col_stride, values[i]);
    }
  } else if constexpr (sizeof(Element) == sizeof(float)) {
    Streamed::Store(static_cast<float4*>(row) + place.Index(quad),
                    make_float4(values[0], values[1], values[2], values[3]));
  } else {
    Streamed::Store(static_cast<uint2*>(row) + place.Index(quad),
                    make_uint2(__byte_perm(values[0], values[1], 0x5410),
                               __byte_perm(values[2], values[3], 0x5410)));
  }
}

// `round(value, column)` gives the 16 bits to store.
template <typename Round>
__device__ __forceinline__ void StoreHalves(void* row, const RowFormat& format, Place place,
                                            int quad, const Quad& values, Round round) {
  uint16_t bits[kQuad];
#pragma unroll
  for (int i = 0; i < kQuad; ++i) bits[i] = round(values[i], place.Column(quad, i));
  StoreElements(row, format, place, quad, bits);
}

// Rounds to nearest.
__device__ __forceinline__ void StoreQuad(void* row, const RowFormat& format, Place place, int quad,
                                          const Quad& values) {
  if (format.dtype == DType::kFloat32) {
    StoreElements(row, format, place, quad, values.values);
  } else if (format.dtype == DType::kFloat16) {
    StoreHalves(row, format, place, quad, values,
                [](float value, uint32_t) { return __half_as_ushort(__float2half_rn(value)); });
  } else {
    StoreHalves(row, format, place, quad, values, [](float value, uint32_t) {
      return __bfloat16_as_ushort(__float2bfloat16_rn(value));
    });
  }
}

}  // namespace embedshard::kernels::cuda
