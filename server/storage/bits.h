// Arrays with a bit for each slot of a table, as kernels::MarkRows sets them.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "base/status_macros.h"
#include "kernels/backend.h"
#include "server/storage/fatal.h"

namespace embedshard::server {

constexpr int64_t WordsOf(int64_t bits) { return (bits + 31) / 32; }

// The new bits are clear. No queued work may use the region.
inline absl::Status GrowBits(kernels::Region& bits, int64_t count, kernels::Backend& backend) {
  const auto before = static_cast<int64_t>(bits.size());
  ES_RETURN_IF_ERROR(bits.Grow(WordsOf(count) * sizeof(uint32_t)));
  return Fatal(backend.Run(
      {{kernels::FillBytes{bits.data() + before, static_cast<int64_t>(bits.size()) - before}}}));
}

}  // namespace embedshard::server
