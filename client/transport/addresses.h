// Reads a fleet's addresses as people write them. Nothing here touches the network.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace embedshard::client {

// Splits a list at commas, semicolons and white space, and returns each address as gRPC takes it.
// The copies of a shard stay one element, with '|' between them.
// `tls` says whether the connections will use TLS, which an address such as https://... demands.
// Failures are INVALID_ARGUMENT.
absl::StatusOr<std::vector<std::string>> ParseAddresses(const std::string& list, bool tls);

std::vector<std::string> CopiesIn(const std::string& address);

// Whether the list is one element with "{i}" where a shard's index goes, or "{r}" for a copy's.
bool IsAddressPattern(const std::string& list);

// As ParseAddresses, for the first `count` shards of such a pattern, and so many copies of each.
absl::StatusOr<std::vector<std::string>> ExpandAddressPattern(const std::string& pattern, int count,
                                                              int copies, bool tls);

}  // namespace embedshard::client
