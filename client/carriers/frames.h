// An attempt as bytes, for any carrier that takes whole calls.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "wire/carrier.h"

namespace embedshard::client {

// The request, with its namespace, and its epoch and envelope if the round trip has payloads.
std::string FrameOf(const wire::Attempt& attempt, const wire::RoundTrip& round_trip);

// Parses the attempt's reply and its envelope. Unless the payload is `elsewhere`, this stores it in
// the attempt's reply payload.
absl::Status ReadReply(std::span<const std::string_view> pieces, bool elsewhere,
                       const wire::RoundTrip& round_trip, wire::Attempt& attempt);

// Ends an attempt that may have reached its shard.
inline void Conclude(wire::Attempt& attempt, const absl::Status& status) {
  attempt.status = status;
  attempt.uncertain = wire::IsTransient(status) || absl::IsInternal(status);
}

}  // namespace embedshard::client
