#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <utility>

#include "server/replication/entry.h"

namespace embedshard::server {

// The end of a copy's log: the entries that another listed copy may lack. A primary and a backup
// pass it on as they change roles. Not thread-safe.
struct Tail {
  void Add(SharedEntry entry) {
    last = entry->message.number();
    entries.push_back(std::move(entry));
  }

  // Every listed copy holds the entries up to this number.
  void NoteSafe(int64_t number) {
    safe = std::max(safe, number);
    while (!entries.empty() && entries.front()->message.number() <= safe) entries.pop_front();
  }

  int64_t last = 0;
  int64_t safe = 0;
  std::deque<SharedEntry> entries;
};

// The most that waits to be sent to a copy, and then the most that waits there to be applied. It
// bounds their memory, and the work that a backup has left when it takes over.
inline constexpr int64_t kWindowBytes = int64_t{256} << 20;

inline int64_t WeightOf(const Entry& entry) {
  constexpr int64_t kMostEntries = 1024;
  return std::max(entry.payload.size, kWindowBytes / kMostEntries);
}

}  // namespace embedshard::server
