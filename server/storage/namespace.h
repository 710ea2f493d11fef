#pragma once

#include <string>

namespace embedshard::server {

// Scopes tables, jobs and restores. No call can name one, so all are in the default.
using Namespace = std::string;
inline constexpr char kDefaultNamespace[] = "";

}  // namespace embedshard::server
