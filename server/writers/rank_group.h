#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "server/engine/limits.h"
#include "server/writers/part.h"
#include "server/writers/ready_update.h"

namespace embedshard::server {

inline absl::Status DamagedRecord() {
  return absl::DataLossError("the record of applied updates is damaged");
}

// The ranks whose parts make one update: all of a synchronous writer's, or one asynchronous rank.
// It keeps one part and one outcome for each, and nothing of earlier updates. Not thread-safe.
//
// An update that a rank fails is answered at once, but stays the current one until every rank has
// sent its part. So a rank is never more than one number ahead of it.
class RankGroup {
 public:
  // Who is waited for, and since when.
  struct Wait {
    Clock::time_point since;
    std::vector<int> ranks;
  };

  // All that outlasts a restart. Parts that wait do not: their ranks send them again.
  struct Saved {
    struct Member {
      int64_t sent = 0;
      bool left = false;
      std::optional<Outcome> outcome;
    };

    int64_t number = 1;
    int64_t steps = 0;
    Clock::duration idle{};  // Since the previous update finished.
    Clock::duration waited{};
    std::vector<std::shared_ptr<TablePartition>> changed;
    std::optional<Outcome> refusal;
    std::vector<Member> members;
    std::optional<UpdateOp> staged;
    Holding holding = Holding::kNone;
    std::vector<RowsOp> writes;
  };

  RankGroup(int first_rank, int size) : first_rank_(first_rank), members_(size) {}

  // Keeps a part and its answer. A repeat of the rank's latest number gets the same outcome.
  void Receive(int64_t number, Part part, Answer answer);
  // The rank counts as idle in every update that it has sent no part of.
  void Leave(int rank) { members_[rank - first_rank_].left = true; }

  // Settles the updates that a rank has failed. True if the current one is then complete, and its
  // number is below `limit`.
  bool Review(int64_t limit);
  // Only after that has returned true. Pass the update to Finish once it is carried out.
  ReadyUpdate TakeReady();
  void Finish(ReadyUpdate& update);

  // Answers the calls whose outcomes are known.
  void Release();
  // Stands in for every rank's commit of the update that is held. Not while running().
  void Commit(const std::vector<Part::Revision>& revisions);
  void DropStaged();  // Not while running().

  // Frees all but an update that is held, and answers every call. Not while running().
  void End(const absl::Status& error);
  // Fails every call with `error`, and takes the parts that wait as not sent. Not while running().
  void TurnAway(const absl::Status& error);

  // Leaves a stretch of time that has just ended out of every wait.
  void Excuse(Clock::time_point from, Clock::time_point to);

  // Of a lone writer, which may begin at any number.
  void StartAt(int64_t number) { members_[0].sent = (number_ = number) - 1; }

  int first_rank() const { return first_rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  // True if Receive would take a part of this number, and not as a repeat.
  bool Expects(int rank, int64_t number) const {
    return number == members_[rank - first_rank_].sent + 1;
  }
  // When the first of the parts that wait came.
  std::optional<Clock::time_point> first_arrival() const;
  Clock::time_point finished() const { return finished_; }  // When the previous update did.
  // The tables whose rows that update changed.
  const std::vector<std::shared_ptr<TablePartition>>& changed() const { return changed_; }
  void ForgetChanged() { changed_.clear(); }

  int64_t number() const { return number_; }  // Of the current update.
  int64_t steps() const { return steps_; }    // Updates finished, not counting those that staged.
  bool running() const { return running_; }   // Between TakeReady and Finish.
  // True if an update waits for the ranks to decide it, which one that they sent as kApply does
  // not.
  bool staged() const { return staged_ && holding_ != Holding::kAfterApply; }
  Holding holding() const { return holding_; }  // It stays while that update's commit runs.
  bool holds() const { return holding_ != Holding::kNone; }
  // When the last update finished, if its outcome has not been released.
  std::optional<Clock::time_point> held_since() const;
  // Set if a part, or a staged update, waits for other parts.
  std::optional<Wait> wait() const;

  // The rank's latest outcome, if it has that number.
  const Outcome* Recall(int rank, int64_t number) const;

  // Time counts until `stopped`. Tables that the shard has dropped are left out.
  Saved Save(Clock::time_point stopped, const Shard& shard) const;
  // For a new group. Stages again what was staged. DATA_LOSS if `saved` is of another size.
  absl::Status Load(Saved saved, Shard& shard);

 private:
  struct Member {
    int64_t sent = 0;  // The number of its latest part.
    Clock::time_point arrived;
    std::optional<Part> part;        // Until it is in an update.
    std::optional<Outcome> outcome;  // Of its latest part.
    std::vector<Answer> answers;     // The calls that wait for that.
    bool left = false;
  };

  bool AllHaveSent() const;
  void Settle(const Outcome& outcome);
  void Advance(bool ends_step);

  int first_rank_;
  std::vector<Member> members_;
  int64_t number_ = 1;
  int64_t steps_ = 0;
  Clock::time_point finished_ = Clock::now();
  std::vector<std::shared_ptr<TablePartition>> changed_;
  Clock::duration waited_{};  // By parts of the current update that were then turned away.
  bool running_ = false;
  bool held_ = false;
  std::optional<Outcome> refusal_;  // Of the current update.
  std::optional<UpdateOp> staged_;
  Holding holding_ = Holding::kNone;
  std::vector<RowsOp> writes_;  // As in ReadyUpdate.
};

}  // namespace embedshard::server
