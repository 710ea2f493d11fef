#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "base/stopwatch.h"
#include "server/engine/batch.h"
#include "server/engine/op.h"

namespace embedshard::server {

// Tells which ids can be sorted before their gradients come. An update is usually made of the same
// ranks' lookups, in the same order, as the one before it. So each update gives a forecast of the
// next, whose batch is put together when its last lookup has come. An update gets that batch only
// if it has exactly those features, so a wrong forecast costs time and nothing else.
//
// The holder of the device calls it, except for Sweep.
class Forecasts {
 public:
  // For a lookup that an update will follow. Returns what is now worth sorting, if anything.
  std::shared_ptr<Batch> NoteLookup(const Op& lookup);
  // Gives the update its batch, if that was foreseen.
  void Match(UpdateOp& update);
  // For an update that has been applied. Returns as NoteLookup does: the next one's may have come.
  std::shared_ptr<Batch> NoteUpdate(const UpdateOp& update);

  // Forgets what has come to nothing.
  void Sweep(Clock::time_point now);

 private:
  // Tells one series of updates from another: its first client, and its first table.
  using Series = std::pair<uint64_t, uint64_t>;

  struct Run {
    LookupName name;
    int32_t first = 0;
    int32_t count = 0;
    std::weak_ptr<Batch> lookup;  // Set with the forecast's batch.
  };

  struct Forecast {
    std::vector<Run> runs;
    std::set<LookupName> missing;
    std::shared_ptr<Batch> batch;
    std::map<uint64_t, int64_t> last_starts;  // By source: its first lookup in the last update.
    Clock::time_point made;
  };

  std::shared_ptr<Batch> Assemble(Forecast& forecast) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Remove(Series series) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  std::map<LookupName, std::weak_ptr<Batch>> lookups_ ABSL_GUARDED_BY(mutex_);  // Tickets own them.
  std::map<Series, Forecast> forecasts_ ABSL_GUARDED_BY(mutex_);
  std::map<LookupName, Series> awaited_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::server
