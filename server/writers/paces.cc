#include "server/writers/paces.h"

#include <algorithm>
#include <chrono>

#include "base/stopwatch.h"

namespace embedshard::server {
namespace {

constexpr size_t kMaxPaces = 4096;

}  // namespace

Pace* Paces::Find(const Writer& writer, int rank) {
  const WriterDefinition& definition = writer.definition();
  const std::pair key(
      definition.space.empty() ? definition.job : definition.space + "/" + definition.job, rank);
  if (definition.alone() || (all_.size() >= kMaxPaces && !all_.contains(key))) return nullptr;
  return &all_[key];
}

void Paces::NotePart(const Writer& writer, int rank, Clock::time_point now) {
  Pace* const pace = Find(writer, rank);
  if (pace == nullptr) return;
  ++pace->parts;
  pace->late_seconds += Seconds(now - writer.FindGroup(rank)->first_arrival().value_or(now));
}

void Paces::NoteTimeout(const Writer& writer, const RankGroup& group) {
  for (const int rank : writer.WaitOf(group).value_or(RankGroup::Wait()).ranks) {
    if (Pace* const pace = Find(writer, rank)) ++pace->timeouts;
  }
}

void Paces::NoteWaits(const Writer& writer, Clock::time_point now) {
  for (const RankGroup& group : writer.groups()) {
    const RankGroup::Wait wait = writer.WaitOf(group).value_or(RankGroup::Wait());
    for (const int rank : wait.ranks) {
      if (Pace* const pace = Find(writer, rank)) {
        pace->awaited_seconds = std::max(pace->awaited_seconds, Seconds(now - wait.since));
      }
    }
  }
}

}  // namespace embedshard::server
