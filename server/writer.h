#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "server/group.h"
#include "server/table.h"

namespace embedshard::server {

// What all of a writer's ranks agree on. shard.proto's OpenWriterRequest says more.
struct WriterDefinition {
  uint64_t id = 0;
  int world_size = 1;
  std::string job;
  std::map<std::string, std::shared_ptr<Table>> tables;  // By name.
  bool asynchronous = false;
  std::optional<int64_t> max_staleness;
  std::chrono::milliseconds timeout{};
  bool accept_half_step = false;

  // It may change any table, and has no seat on one.
  bool alone() const { return tables.empty(); }
};

// How far groups have come, by writer and first rank: the number of the next update of each.
using Positions = std::map<std::pair<uint64_t, int>, int64_t>;

// While a shard is paused, the only updates that go ahead are those that a group needs to reach its
// number here.
struct Pause {
  int64_t LimitOf(uint64_t writer, int first_rank) const {
    const auto found = catch_up.find({writer, first_rank});
    return found == catch_up.end() ? 0 : found->second;
  }

  Positions catch_up;
};

// One launch of a training job on this shard: its ranks, and how long they may wait for each other.
// Not thread-safe.
class Writer {
 public:
  // `pause` must outlive it.
  Writer(WriterDefinition definition, const std::optional<Pause>& pause);

  const WriterDefinition& definition() const { return definition_; }
  // Why it takes no more parts, or OK.
  const absl::Status& end() const { return end_; }
  // True while a ballot is out.
  bool running() const;
  const std::vector<Group>& groups() const { return groups_; }
  // False if the group will never take another part.
  bool IsOpen(const Group& group) const;
  // Null if there is no such rank.
  const Group* FindGroup(int rank) const;

  // `rank` is in the definition's world.
  absl::Status Open(const WriterDefinition& definition, int rank, uint64_t nonce);
  // Opens a lone writer, whose first part has this number.
  void StartAlone(int64_t number);

  // These return an update that has become complete. Carry it out and pass it to Finish.
  std::optional<Ballot> Receive(int64_t number, Part part, Answer answer);
  std::optional<Ballot> Close(int rank, bool leave);
  std::optional<Ballot> Proceed(int rank);  // For when the pause has changed.
  // Returns a number that tells this update from all others. `rank` is the one that completed it.
  uint64_t Finish(int rank, Ballot& ballot);

  // Ends the writer if a rank has been waited for too long.
  void Expire(Clock::time_point now);
  // As Group's.
  void Excuse(Clock::time_point from, Clock::time_point to);
  // If the latest update changed one of these tables, it is not expected on other shards any more.
  void Accept(const std::map<std::string, std::shared_ptr<Table>>& tables);
  // As Group::TurnAway, for those that are not running.
  void TurnAway(const absl::Status& error);
  // Answers every call with `error`, apart from those of updates that are running.
  void End(const absl::Status& error);

 private:
  friend class Ledger;

  struct Rank {
    uint64_t nonce = 0;  // 0 until it is opened.
    bool closed = false;
  };

  bool Has(int rank) const { return rank >= 0 && rank < definition_.world_size; }
  Group& GroupOf(int rank) { return groups_[definition_.asynchronous ? rank : 0]; }
  // The ranks that are too far behind for a group's outcome to be released.
  std::vector<int> Laggards(const Group& group) const;
  std::optional<Ballot> Progress(Group& group);
  void Release(Group& changed);

  const WriterDefinition definition_;
  const std::optional<Pause>& pause_;
  std::vector<Rank> ranks_;
  int closed_ranks_ = 0;
  std::vector<Group> groups_;
  absl::Status end_;
};

}  // namespace embedshard::server
