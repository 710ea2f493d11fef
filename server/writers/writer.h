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
#include "server/storage/table_partition.h"
#include "server/writers/rank_group.h"

namespace embedshard::server {

// What all of a writer's ranks agree on. shard.proto's OpenWriterRequest says more.
struct WriterDefinition {
  uint64_t id = 0;
  int world_size = 1;
  std::string job;
  std::map<std::string, std::shared_ptr<TablePartition>> tables;  // By name.
  bool asynchronous = false;
  std::optional<int64_t> max_staleness;
  std::chrono::milliseconds timeout{};
  bool accept_half_step = false;
  Namespace space = kDefaultNamespace;

  // It may change any table, and has no record on one.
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
  struct Rank {
    uint64_t nonce = 0;  // 0 until it is opened.
    bool closed = false;
  };

  // All that outlasts a restart.
  struct Saved {
    WriterDefinition definition;
    std::vector<Rank> ranks;
    std::vector<RankGroup::Saved> groups;
    absl::Status end;
  };

  // `pause` must outlive it.
  Writer(WriterDefinition definition, const std::optional<Pause>& pause);

  const WriterDefinition& definition() const { return definition_; }
  // Why it takes no more parts, or OK.
  const absl::Status& end() const { return end_; }
  // True while an update is out.
  bool running() const;
  bool holds() const;  // Any of its groups does.
  const std::vector<RankGroup>& groups() const { return groups_; }
  // False if the group will never take another part.
  bool IsOpen(const RankGroup& group) const;
  // Null if there is no such rank.
  const RankGroup* FindGroup(int rank) const;

  // `rank` is in the definition's world.
  absl::Status Open(const WriterDefinition& definition, int rank, uint64_t nonce);
  // Opens a lone writer, whose first part has this number.
  void StartAlone(int64_t number);

  // These return true if the update of the rank's group is ready to be carried out.
  bool Receive(int64_t number, Part part, Answer answer);
  bool Close(int rank, bool leave);
  bool Commit(int rank, const std::vector<Part::Revision>& revisions);  // As RankGroup's.
  bool Review(int rank);  // For when the pause has changed.
  // That update, if it is still ready. Carry it out and pass it to Finish.
  std::optional<ReadyUpdate> TakeReady(int rank);
  // Returns a number that tells this update from all others.
  uint64_t Finish(int rank, ReadyUpdate& update);

  // Of the rank's group, unless that is running.
  void DropStaged(int rank);

  // For which ranks the group waits: to send their parts, or to catch up with it.
  std::optional<RankGroup::Wait> WaitOf(const RankGroup& group) const;
  // DEADLINE_EXCEEDED, with the ranks, if the group has waited for them for too long.
  absl::Status CheckPatience(const RankGroup& group, Clock::time_point now) const;
  // As RankGroup's.
  void Excuse(Clock::time_point from, Clock::time_point to);
  // If the latest update changed one of these tables, it is not expected on other shards any more.
  void Accept(const std::map<std::string, std::shared_ptr<TablePartition>>& tables);
  // As RankGroup::TurnAway, for those that are not running.
  void TurnAway(const absl::Status& error);
  // Answers every call with `error`, apart from those of updates that are running.
  void End(const absl::Status& error);

  // As RankGroup's. If a table is left out, the parts that name it then fail as they would have.
  Saved Save(Clock::time_point stopped, const Shard& shard) const;
  // For a new writer with the saved definition.
  absl::Status Load(Saved saved, Shard& shard);

 private:
  bool Has(int rank) const { return rank >= 0 && rank < definition_.world_size; }
  RankGroup& GroupOf(int rank) { return groups_[definition_.asynchronous ? rank : 0]; }
  // The ranks that are too far behind for a group's outcome to be released.
  std::vector<int> Laggards(const RankGroup& group) const;
  // A part that names a table which is not the writer's becomes a failure.
  void CheckTables(Part& part);
  bool Progress(RankGroup& group);
  void Release(RankGroup& changed);

  const WriterDefinition definition_;
  const std::optional<Pause>& pause_;
  std::vector<Rank> ranks_;
  int closed_ranks_ = 0;
  std::vector<RankGroup> groups_;
  absl::Status end_;
  std::vector<std::shared_ptr<TablePartition>> checked_;  // The latest list that has passed.
};

}  // namespace embedshard::server
