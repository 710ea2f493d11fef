#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "server/writers/writer.h"

namespace embedshard::server {

// How one rank of a job has kept up.
struct Pace {
  int64_t parts = 0;
  double late_seconds = 0;     // After the first part of each update, summed.
  double awaited_seconds = 0;  // For how long other ranks have now been waiting for it.
  int64_t timeouts = 0;        // Writers that have ended because it did not come.
};

// The Pace of each rank that a shard has met, up to a limit. Lone writers have none. Not
// thread-safe.
class Paces {
 public:
  using Map =
      std::map<std::pair<std::string, int>, Pace>;  // By "namespace/job" or "job", and rank.

  const Map& all() const { return all_; }

  // Call these two before the writer hears of the event.
  void NotePart(const Writer& writer, int rank, Clock::time_point now);
  void NoteTimeout(const Writer& writer, const RankGroup& group);
  // Raises `awaited_seconds`, so it is for a copy that is about to be reported.
  void NoteWaits(const Writer& writer, Clock::time_point now);

 private:
  Pace* Find(const Writer& writer, int rank);  // Null if it is to have none.

  Map all_;
};

}  // namespace embedshard::server
