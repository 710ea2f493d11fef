#pragma once

#include <condition_variable>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "base/stopwatch.h"
#include "embedshard/v1/replica.pb.h"
#include "server/replication/options.h"

namespace embedshard::server {

// Exchanges ReplicaInfo with each other copy, on a thread for each. What it sees decides only when
// a change is tried, never whether that is safe. Any thread may call it.
class Gossip {
 public:
  struct Sighting {
    bool down() const { return failures >= 2; }
    // True if it answers, and `info` was asked for after this time.
    bool FreshSince(Clock::time_point time) const { return failures == 0 && asked > time; }

    v1::ReplicaInfo info;  // The latest answer.
    Clock::time_point asked;
    int failures = 0;  // Since then.
    absl::Status failure;
    // Set if the first of those has timed out: when that exchange began.
    std::optional<Clock::time_point> silent_since;
  };

  // `heard` is called after each exchange, with the record that the other copy knows.
  Gossip(const ReplicaOptions& options, std::function<v1::ReplicaInfo()> own,
         std::function<void(const v1::ReplicaRecord&)> heard);

  // One that is not among the peers is down.
  Sighting Of(int replica) const;
  // Begins the next exchanges now.
  void Hurry();

 private:
  void Run(int replica, const std::stop_token& stop);

  const ReplicaOptions& options_;
  const std::function<v1::ReplicaInfo()> own_;
  const std::function<void(const v1::ReplicaRecord&)> heard_;
  mutable Mutex mutex_;
  std::condition_variable_any hurried_;
  int64_t hurries_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Sighting> sightings_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::jthread> threads_;  // Last, to stop first.
};

// FAILED_PRECONDITION unless the other is a different copy of the same shard.
absl::Status CheckSameShard(const v1::ReplicaInfo& own, const v1::ReplicaInfo& other);

}  // namespace embedshard::server
