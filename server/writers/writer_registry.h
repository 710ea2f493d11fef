#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "server/engine/shard.h"
#include "server/writers/commit_log.h"
#include "server/writers/paces.h"
#include "server/writers/writer.h"

namespace embedshard::server {

// What a job's writers have applied to one table. Shards with equal histories hold the same steps.
struct History {
  int64_t updates = 0;
  uint64_t digest = 0;
};
using Histories = std::map<std::string, History>;  // By table.

// All of a shard's writers. Any thread may call it. No call waits for a trainer: a part that has to
// leaves its Answer here. In a server, it is changed through ShardState::Apply alone.
//
// A writer is kept for as long as it is the latest of its job on some table, and a lone one for an
// hour after its last part, or until what it holds is decided. Each has at most one part a rank and
// one staged update a group.
class WriterRegistry {
 public:
  struct Address {
    uint64_t writer = 0;
    int rank = 0;
    int64_t number = 0;
    bool alone = false;
    uint64_t epoch = 0;
    Namespace space = kDefaultNamespace;
  };

  // Names a group by one of its ranks.
  struct GroupName {
    uint64_t writer = 0;
    int rank = 0;
  };

  // A writer that has waited too long. It holds only while the group is at the same update.
  struct Lapse {
    GroupName group;
    int64_t number = 0;
    absl::Status error;  // Ends the writer. OK forgets a lone one that has lain idle.
  };

  // On how many tables an update has been applied, or staged.
  struct Decision {
    int64_t changed = 0;
    int64_t staged = 0;
  };

  // One job's place on one table.
  struct JobRecord {
    uint64_t writer = 0;
    History history;
  };
  using JobRecords = std::map<std::string, JobRecord>;  // By job.

  // All that outlasts a restart, so that a part which is sent again is still known for a repeat.
  struct Saved {
    struct Entry {
      Writer::Saved writer;
      Histories inherited;
    };

    std::vector<Entry> writers;
    std::map<std::shared_ptr<TablePartition>, JobRecords> records;
    std::map<std::shared_ptr<TablePartition>, int64_t> accepted_steps;
    std::vector<uint64_t> forgotten;
    std::vector<HeldUpdate> commits;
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
    Positions undecided;  // How far the groups that have staged an update are once that is decided.
    std::string behind;
    std::map<std::string, TableRecord>
        tables;  // By name. In kEveryNamespace, the histories of one name are summed.
  };

  explicit WriterRegistry(Shard& shard) : shard_(shard) {}
  ~WriterRegistry() { Drain(); }

  // Returns the histories as of when the writer's first rank came.
  absl::StatusOr<Histories> Open(const WriterDefinition& definition, int rank, uint64_t nonce,
                                 uint64_t epoch);
  // False if Receive would answer without looking at the part, which need then not be decoded.
  bool Wants(const Address& address) const;

  // These return the groups whose updates have become ready. Pass each to Decide.
  std::vector<GroupName> Receive(const Address& address, Part part, const Answer& answer);
  std::vector<GroupName> Close(uint64_t id, int rank, bool leave, bool settled);
  std::vector<GroupName> SetPause(const std::optional<Pause>& pause,
                                  const Namespace& scope);  // Or lifts it.
  // Carries out the group's update, if it is still ready, and answers its parts.
  Decision Decide(GroupName group);

  // These are shard.proto's Heal, and are in healing.cc.
  std::vector<HeldUpdate> Holds(const Namespace& scope) const;
  HeldUpdate Recall(HeldUpdate update) const;
  void EndHolders(std::span<const HeldUpdate> updates);
  std::vector<GroupName> SettleHolds(std::span<const HeldUpdate> updates);

  // `wanted` is how far other shards have come.
  Cut CutAt(const Positions& wanted, const Namespace& scope) const;

  std::vector<Lapse> FindLapses(Clock::time_point now) const;
  void Expire(const Lapse& lapse);

  // For a restore: forgets a namespace's writers and histories. None may be running.
  void Reset(const Namespace& space);
  // Waits for the updates that are running. Answers all else, now and later, with UNAVAILABLE.
  void Drain();

  // These two need no update to be running. The first answers the parts that wait with UNAVAILABLE,
  // and the second forgets everything.
  void TurnAway(const Namespace& scope = kEveryNamespace);
  void Clear();
  // After a resize, and with nothing staged: refers to the partitions that the shard has now.
  absl::Status Rebind(const Namespace& scope);
  std::map<Namespace, Pause> pauses() const;

  // After Drain or TurnAway. What belongs to dropped tables is left out.
  Saved Save(const Namespace& scope = kEveryNamespace) const;
  // For a registry that has none of them, on a shard that has the tables that it had.
  absl::Status Load(Saved saved);

  Paces::Map paces() const;

 private:
  struct Entry {
    // The job's histories in `records_` for its latest update, whose tables the next mostly has
    // too.
    struct Found {
      std::vector<std::shared_ptr<TablePartition>> tables;
      std::vector<History*> histories;
    };

    Writer writer;
    Histories inherited;
    Found found;
  };
  // Of one namespace's writers.
  struct Halt {
    std::optional<Pause> pause;
    // Since when they have been paused, or the shard draining. Nobody is late for that time.
    std::optional<Clock::time_point> since;
  };

  using Entries = std::map<uint64_t, Entry>;  // By id.

  // True if the group's latest change may still be on its way to other shards.
  bool IsAwaited(const Writer& writer, const RankGroup& group, Clock::time_point now) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckNotGone(uint64_t id) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckRoom(const WriterDefinition& definition) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Ends the writers that the new one replaces. False if one of them is still applying an update.
  bool Vacate(const WriterDefinition& definition) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Add(const WriterDefinition& definition) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::span<History* const> HistoriesOf(Entry& entry,
                                        std::span<const std::shared_ptr<TablePartition>> tables)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // For an update of a writer that has ended, whose job may have opened another since.
  void RecordLate(const Writer& writer, const RankGroup& group, uint64_t fingerprint)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EraseRecords(absl::FunctionRef<bool(const TablePartition&)> unwanted)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ForgetSuperseded() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Ends a writer, and forgets it. Returns the next.
  Entries::iterator Remove(Entries::iterator entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Halt& HaltOf(const Namespace& space) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  const Halt& HaltOf(const Writer& writer) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return halts_.at(writer.definition().space);
  }
  void ExcusePause(const Namespace& space) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Forget(uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status AddAlone(const Address& address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Shard& shard_;
  mutable Mutex mutex_;
  std::condition_variable finished_;  // An update has.
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  Entries writers_ ABSL_GUARDED_BY(mutex_);
  std::map<std::shared_ptr<TablePartition>, JobRecords> records_ ABSL_GUARDED_BY(mutex_);
  std::map<std::shared_ptr<TablePartition>, int64_t> accepted_steps_ ABSL_GUARDED_BY(mutex_);
  // The latest writers to be forgotten, so that a straggler of theirs cannot open them again.
  std::deque<uint64_t> forgotten_ ABSL_GUARDED_BY(mutex_);
  CommitLog commits_ ABSL_GUARDED_BY(mutex_);
  // A namespace that is new here starts with that of kEveryNamespace.
  std::map<Namespace, Halt> halts_ ABSL_GUARDED_BY(mutex_) = {{kEveryNamespace, {}}};
  Paces paces_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::server
