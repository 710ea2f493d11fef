// Reads a fleet's addresses as people write them. Nothing here touches the network.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace embedshard::client {

// Splits a list at commas, semicolons and white space, and returns each address as gRPC takes it.
// `tls` says whether the connections will use TLS, which an address such as https://... demands.
// Failures are INVALID_ARGUMENT.
absl::StatusOr<std::vector<std::string>> ParseAddresses(const std::string& list, bool tls);

// Whether the list is one address with "{i}" where a shard's index goes.
bool IsAddressPattern(const std::string& list);

// As ParseAddresses, for the first `count` shards of such a pattern.
absl::StatusOr<std::vector<std::string>> ExpandAddressPattern(const std::string& pattern, int count,
                                                              bool tls);

}  // namespace embedshard::client
