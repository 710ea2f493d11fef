#pragma once

#include <condition_variable>
#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "server/engine/shard.h"
#include "server/store/retention.h"
#include "server/store/store.h"

namespace embedshard::server {

// Looks after the checkpoint directory between saves, on shard 0: deletes what is no longer needed,
// and tells of damage. It has a thread of its own, as retention may have files to read. Any thread
// may call it.
class Janitor {
 public:
  // What is known of the checkpoints.
  struct Survey {
    std::vector<v1::CheckpointInfo> damaged;
    int64_t usable = 0;
  };

  Janitor(Store& store, Shard& shard) : store_(store), shard_(shard) {}

  // Nothing is deleted from when Hold returns until Release, which begins a round of work.
  // Hold returns whether the last round has deleted all that it should.
  bool Hold();
  void Release();
  // For the next round. `saved` has just been committed.
  void Retain(Retention retention, const v1::Manifest& saved);
  // Returns once the rounds that are due have ended, or at the deadline.
  void Await(Clock::time_point deadline);
  // Leaves what has not been done to later saves.
  void Stop();

  // Takes a listing as the latest, and logs damage that is new.
  void Note(std::span<const Store::Entry> entries);
  Survey survey() const;

 private:
  void Run(const std::stop_token& stop);
  // Deletes what it can, and returns the files that must be read before it can delete more.
  absl::StatusOr<std::vector<v1::SavedFile>> Tidy(std::span<const Retention> retentions,
                                                  const std::set<std::string>& trusted);

  Store& store_;
  Shard& shard_;

  mutable Mutex mutex_;
  std::condition_variable_any changed_;
  bool held_ ABSL_GUARDED_BY(mutex_) = false;
  bool due_ ABSL_GUARDED_BY(mutex_) = false;  // A round is wanted, or is under way.
  bool tidy_ ABSL_GUARDED_BY(mutex_) = false;
  bool deleting_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<Retention> retentions_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> trusted_ ABSL_GUARDED_BY(mutex_);  // As for PlanRetention.
  Survey survey_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_{[this](const std::stop_token& stop) { Run(stop); }};  // Last, to stop first.
};

}  // namespace embedshard::server
