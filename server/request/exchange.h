#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "wire/door.h"

namespace embedshard::server {

// What a caller's token lets it do. Each includes the one before.
enum class Access : uint8_t { kNone, kLookup, kAll };

// One call as bytes, whatever has carried it.
struct Exchange {
  std::vector<std::string_view> request;      // A serialized message, in pieces.
  std::shared_ptr<const void> request_owner;  // Dropped once they have been read.
  Access access = Access::kAll;
  std::function<bool()> cancelled = [] { return false; };
  wire::Finish finish;
  std::optional<wire::Handover> handover;
};

}  // namespace embedshard::server
