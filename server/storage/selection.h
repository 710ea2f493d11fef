// Finds the lowest ranks of directories, by reading all of their slots a few times.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "kernels/rules/directory.h"
#include "wire/work.h"

namespace embedshard::server {

// The order of eviction after step `now`.
kernels::Ranking RankingAt(int64_t now, bool by_frequency);

struct Selection {
  kernels::DirectoryView directory;
  kernels::Ranking ranking;
  int64_t wanted = 0;  // From 1 to the number of slots in use.
  int64_t slack = 0;   // So many fewer will do, which saves passes. Less than `wanted`.
  kernels::Ranking::Rank* last = nullptr;  // Gets the rank up to which there are that many slots.
};

// The directories share the launches and the waits.
absl::Status Select(std::span<const Selection> selections, wire::Work& work);

}  // namespace embedshard::server
