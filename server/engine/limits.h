#pragma once

#include <chrono>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/stopwatch.h"
#include "wire/limits.h"

namespace embedshard::server {

// What clients may ask of a shard. docs/operations.md says what happens past each.
struct Limits {
  int64_t message_bytes = int64_t{1} << 30;
  int64_t update_bytes = int64_t{8} << 30;
  int64_t update_ids = int64_t{1} << 30;
  int64_t tables = 4096;
  int64_t ticket_bytes = int64_t{1} << 30;
  int64_t unfinished_updates = 1024;
  int64_t bytes_in_flight = int64_t{4} << 30;  // For lookups, and as many again for updates.
  int64_t shared_bytes = int64_t{8} << 30;
  int64_t snapshot_bytes = int64_t{4} << 30;
  int64_t connections = 4096;
  std::chrono::milliseconds transfer_timeout = std::chrono::seconds(30);
};

inline absl::Status CheckShare(const Limits& limits, int ranks, int64_t bytes, int64_t ids) {
  return wire::CheckShare({limits.update_bytes, limits.update_ids}, ranks, {bytes, ids});
}

inline absl::Status CheckReplyBytes(const Limits& limits, int64_t bytes) {
  if (bytes <= limits.message_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("the reply would be ", bytes,
                                                   " bytes, want at most ", limits.message_bytes,
                                                   " (--max_message_bytes); ask for fewer rows"));
}

}  // namespace embedshard::server
