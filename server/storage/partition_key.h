#pragma once

#include <compare>
#include <cstdint>
#include <string>

namespace embedshard::server {

// Scopes tables, jobs and restores. No call can name one, so all are in the default.
using Namespace = std::string;
inline constexpr char kDefaultNamespace[] = "";

// What a shard keeps rows under.
struct PartitionKey {
  std::strong_ordering operator<=>(const PartitionKey&) const = default;

  Namespace space;
  std::string table;
  int32_t partition = 0;
};

}  // namespace embedshard::server
