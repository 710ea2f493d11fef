#pragma once

#include <string>

namespace embedshard {

// Scopes tables, jobs, checkpoints and restores.
using Namespace = std::string;

inline constexpr char kDefaultNamespace[] = "";
// Stands for all of them where a scope is wanted, as in a resize.
inline constexpr char kEveryNamespace[] = "*";

inline bool Covers(const Namespace& scope, const Namespace& space) {
  return scope == space || scope == kEveryNamespace;
}

}  // namespace embedshard
