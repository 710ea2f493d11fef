#pragma once

namespace embedshard::wire {

// Of one shard: its primary and its backups.
inline constexpr int kMostCopies = 3;

}  // namespace embedshard::wire
