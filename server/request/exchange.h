#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/request/transfers.h"
#include "wire/door.h"

namespace embedshard::server {

// What a caller's token lets it do. kAll includes kLookup. kPeer is for the shard's other copies.
enum class Access : uint8_t { kNone, kLookup, kAll, kPeer };

inline absl::Status UnknownToken() {
  return absl::UnauthenticatedError("the call has no bearer token that this shard knows");
}

// For a carrier that moves payloads to and from the device itself.
struct Landed {
  absl::StatusOr<ChargedPayload> request;  // A failure says why its bytes were thrown away.
  int64_t size = 0;
  ChargedPayload* reply = nullptr;  // Is set before `finish` is called.
};

// One call as bytes, whatever has carried it.
struct Exchange {
  std::vector<std::string_view> request;      // A serialized message, in pieces.
  std::shared_ptr<const void> request_owner;  // Dropped once they have been read.
  Access access = Access::kAll;
  std::function<bool()> cancelled = [] { return false; };
  wire::Finish finish;
  std::optional<wire::Handover> handover;
  std::optional<Landed> landed;
  // Says where the call is from, until `finish`. Unset within the shard's own process.
  std::function<std::string()> caller;
};

}  // namespace embedshard::server
