// Splits a serialized message into the fields that carry it and the rest, so that its payload never
// passes through protobuf. Those fields have the same numbers in every message that has them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace embedshard::wire {

struct Frame {
  std::string body;  // The other fields, serialized.
  uint64_t epoch = 0;
  bool has_envelope = false;
  std::string envelope;                   // Serialized.
  std::vector<std::string_view> payload;  // Parts of the input.
};

// `pieces` are one message, cut anywhere. INVALID_ARGUMENT unless they are protobuf.
absl::StatusOr<Frame> SplitFrame(std::span<const std::string_view> pieces);

// Each appends a field to a serialized message. The payload's own bytes must follow its header.
void AppendSpace(std::string_view space, std::string& message);
void AppendEpoch(uint64_t epoch, std::string& message);
void AppendEnvelope(std::string_view envelope, std::string& message);
void AppendPayloadHeader(int64_t size, std::string& message);

}  // namespace embedshard::wire
