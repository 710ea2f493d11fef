// Limits of the protocol that do not depend on a server's flags.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace embedshard::wire {

// The most features, and the most tables, in one request.
inline constexpr int kMaxFeatures = 1 << 16;

// More than a message spends on framing one tensor. A reply's size is reckoned with this.
inline constexpr int64_t kTensorOverheadBytes = 32;

// In a payload, every tensor starts at a multiple of this.
inline constexpr int64_t kTensorAlignment = 16;
constexpr int64_t Aligned(int64_t bytes) {
  return (bytes + kTensorAlignment - 1) / kTensorAlignment * kTensorAlignment;
}

// Of a transfer.
inline constexpr int64_t kMaxStripes = 1 << 16;
inline constexpr int64_t kMaxStripeBytes = int64_t{16} << 20;

// A shard remembers a lone writer for this long after its last part.
inline constexpr int64_t kLoneWriterMs = 3'600'000;

// Of a writer: its ranks, how long they may wait for each other, and the text of a failure.
inline constexpr int kMaxWorldSize = 1 << 16;
inline constexpr int64_t kMaxWaitMs = 86'400'000;
inline constexpr int kMaxFailureBytes = 1024;

struct UpdateSize {
  int64_t bytes = 0;
  int64_t ids = 0;
};

// Each of the ranks whose parts make one update may send an equal share of the largest.
inline absl::Status CheckShare(UpdateSize largest, int ranks, UpdateSize part) {
  if (part.bytes <= largest.bytes / ranks && part.ids <= largest.ids / ranks)
    return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("a shard's part of the update has ", part.bytes, " bytes and ", part.ids,
                   " ids, want at most ", largest.bytes / ranks, " and ", largest.ids / ranks,
                   " from each of ", ranks, " ranks (--max_update_bytes, --max_update_ids)"));
}

// A server pings a quiet connection this often. Each end closes it if no answer comes in time.
inline constexpr int kKeepaliveMs = 30'000;
inline constexpr int kKeepaliveTimeoutMs = 60'000;
// A server that is pinged more often than this closes the connection.
inline constexpr int kShortestPingIntervalMs = 500;

}  // namespace embedshard::wire
