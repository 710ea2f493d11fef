#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace embedshard::wire {

// Joins `pieces` at `to`, for a device to read next. An ordinary store first fetches its line into
// a cache, from which the device must then take it; these go straight to memory.
inline void CopyUncached(std::span<const std::string_view> pieces, char* to) {
  for (std::string_view piece : pieces) {
#ifdef __x86_64__
    constexpr size_t kLine = 64;
    constexpr size_t kAhead = 1024;
    const size_t head = piece.copy(to, -reinterpret_cast<uintptr_t>(to) % kLine);
    to += head;
    for (piece.remove_prefix(head); piece.size() >= kLine; piece.remove_prefix(kLine)) {
      if (piece.size() > kAhead) __builtin_prefetch(&piece[kAhead]);
      for (size_t i = 0; i < kLine; i += sizeof(__m128i), to += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(&piece[i])));
      }
    }
#endif
    to = std::ranges::copy(piece, to).out;
  }
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace embedshard::wire
