#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "server/shard.h"
#include "server/writer.h"

namespace embedshard::server {

// What a job's writers have applied to one table. Shards with equal histories hold the same steps.
struct History {
  int64_t updates = 0;
  uint64_t digest = 0;
};
using Histories = std::map<std::string, History>;  // By table.

// How one rank of a job has kept up.
struct Pace {
  int64_t parts = 0;
  double late_seconds = 0;  // After the first part of each update, summed.
};

// All of a shard's writers. Any thread may call it. No call waits for a trainer: a part that has to
// leaves its Answer here, and the call that completes an update carries it out.
//
// A writer is kept for as long as it is the latest of its job on some table, and a lone one for an
// hour after its last part, so their number is bounded. Each holds at most one part a rank and one
// staged update a group.
class Writers {
 public:
  struct Address {
    uint64_t writer = 0;
    int rank = 0;
    int64_t number = 0;
    bool alone = false;
    uint64_t epoch = 0;
  };

  struct TableRecord {
    std::map<std::string, History> histories;  // By job.
    int64_t accepted_step = 0;
  };

  // What has been applied, for comparing with other shards. checkpoint.proto's PauseResponse and
  // AuditResponse say more.
  struct Cut {
    bool done = true;
    Positions positions;
    std::string behind;
    std::map<std::string, TableRecord> tables;  // By name.
  };

  explicit Writers(Shard& shard) : shard_(shard) {}
  ~Writers() { Drain(); }

  // Returns the histories as of when the writer's first rank came.
  absl::StatusOr<Histories> Open(const WriterDefinition& definition, int rank, uint64_t nonce,
                                 uint64_t epoch);
  // False if Receive would answer without looking at the part, which need then not be decoded.
  bool Wants(const Address& address) const;
  void Receive(const Address& address, Part part, const Answer& answer);
  void Close(uint64_t id, int rank, bool leave);

  // Sets the pause, or lifts it, and carries out the updates that may now go ahead.
  void SetPause(std::optional<Pause> pause);
  // `wanted` is how far other shards have come.
  Cut CutAt(const Positions& wanted) const;

  // For a restore: forgets every writer and history. None may be running.
  void Reset();
  // Waits for the updates that are running. Answers all else, now and later, with UNAVAILABLE.
  void Drain();
  // Ends the writers that have waited too long, and forgets lone ones that are old.
  void Expire(Clock::time_point now);

  std::map<std::pair<std::string, int>, Pace> paces() const;  // By job and rank.

 private:
  friend class Ledger;

  // One job's place on one table.
  struct Seat {
    uint64_t writer = 0;
    History history;
  };
  using Seats = std::map<std::string, Seat>;  // By job.

  struct Entry {
    Writer writer;
    Histories inherited;
  };

  // True if the group's latest change may still be on its way to other shards.
  bool IsAwaited(const Writer& writer, const Group& group, Clock::time_point now) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Holds(const Table& table) const { return shard_.Find(table.name(), table.instance()).ok(); }
  absl::Status CheckNotGone(uint64_t id) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckRoom(const WriterDefinition& definition) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Ends the writers in the new one's seats. False if one of them is still applying an update.
  bool Vacate(const WriterDefinition& definition) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Add(const WriterDefinition& definition) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ForgetUnseated() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Releases the lock while the device works.
  void Run(Writer& writer, int rank, std::optional<Ballot> ballot,
           std::unique_lock<std::mutex>& lock);
  void ExcusePause() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Forget(uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status AddAlone(const Address& address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NotePace(const Writer& writer, const Address& address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Shard& shard_;
  mutable std::mutex mutex_;
  std::condition_variable finished_;  // An update has.
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<uint64_t, Entry> writers_ ABSL_GUARDED_BY(mutex_);
  std::map<std::shared_ptr<Table>, Seats> seats_ ABSL_GUARDED_BY(mutex_);
  std::map<std::shared_ptr<Table>, int64_t> accepted_steps_ ABSL_GUARDED_BY(mutex_);
  // The latest writers to be forgotten, so that a straggler of theirs cannot open them again.
  std::deque<uint64_t> forgotten_ ABSL_GUARDED_BY(mutex_);
  std::optional<Pause> pause_ ABSL_GUARDED_BY(mutex_);
  // Since when the shard has been paused or draining. Nobody is late for that time.
  std::optional<Clock::time_point> stopped_ ABSL_GUARDED_BY(mutex_);
  std::map<std::pair<std::string, int>, Pace> paces_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::server
