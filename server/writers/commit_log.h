#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <utility>
#include <vector>

#include "server/writers/part.h"

namespace embedshard::server {

// The latest held update that each group has committed here, for deciding it on the shards that
// still hold it. It outlasts the writers. No group goes further until all shards have caught up, so
// the latest is enough. Not thread-safe.
class CommitLog {
 public:
  // `update` has its commit.
  void Add(HeldUpdate update) {
    const auto [place, fresh] = places_.try_emplace({update.writer, update.first_rank});
    if (!fresh) commits_.erase(place->second);
    place->second = commits_.insert(commits_.end(), std::move(update));
    if (commits_.size() <= kMostGroups) return;
    places_.erase({commits_.front().writer, commits_.front().first_rank});
    commits_.pop_front();
  }

  // Null unless that update has been committed.
  const HeldUpdate* Find(const HeldUpdate& update) const {
    const auto place = places_.find({update.writer, update.first_rank});
    const bool same = place != places_.end() && place->second->number == update.number;
    return same ? &*place->second : nullptr;
  }

  std::vector<HeldUpdate> All() const { return {commits_.begin(), commits_.end()}; }

 private:
  // Twice the ranks of the largest writer. Every new client heals before it adds to these.
  static constexpr size_t kMostGroups = 1 << 17;

  std::list<HeldUpdate> commits_;  // Oldest first.
  std::map<std::pair<uint64_t, int>, std::list<HeldUpdate>::iterator> places_;
};

}  // namespace embedshard::server
