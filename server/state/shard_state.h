#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/engine/shard.h"
#include "server/state/change.h"
#include "server/state/transition.h"
#include "server/writers/writer_registry.h"

namespace embedshard::server {

// The call on whose behalf a change is made. It is no part of the change.
struct Caller {
  Timing* timing = nullptr;
  Answer answer = [](const absl::StatusOr<Outcome>&) {};  // For AddPart.
};

// What came of a change. Each field is set by the changes that it names.
struct Applied {
  SharedTable table;                             // CreateTable.
  std::vector<int64_t> steps;                    // UpdateRows: one for each table.
  int64_t new_ids = 0;                           // WriteRows.
  Histories histories;                           // OpenRank.
  std::vector<WriterRegistry::GroupName> ready;  // AddPart, CloseRank, SettleHolds, SetPause.
  WriterRegistry::Decision decision;             // DecideUpdate.
  bool eviction_put_off = false;                 // Any, if no other overlaps it.
};

// Puts a shard's changes in one order, and passes them on.
class Journal {
 public:
  using Make = absl::FunctionRef<absl::StatusOr<Applied>(Change)>;

  virtual ~Journal() = default;
  // Calls `make` once, unless it fails the change.
  virtual absl::StatusOr<Applied> Record(Change change, Make make) = 0;
};

// A shard's tables and writers, and the one way to change them. Any thread may call it.
//
// The same changes in the same order leave two shards alike, unless one runs short of memory. Calls
// may overlap, so that a part need not wait for the device; their order is then the order in which
// they reach the writers' lock and the device.
class ShardState {
 public:
  using Observer = std::function<void(const Change&)>;

  // The shard must outlive it. `observer`, if set, sees each change before it is made.
  explicit ShardState(Shard& shard, Observer observer = nullptr)
      : shard_(shard), writers_(shard), observer_(std::move(observer)) {}

  // For all that changes nothing, such as lookups.
  Shard& shard() const { return shard_; }
  const WriterRegistry& writers() const { return writers_; }
  const Transition& transition() const { return transition_; }

  // Makes this change and no other. May wait for the device, and never waits for a trainer.
  absl::StatusOr<Applied> Apply(Change change, const Caller& caller = {});
  // The same, past the journal: for a change that comes from one, or concerns this process alone.
  absl::StatusOr<Applied> Replay(Change change, const Caller& caller = {});
  // Call it before any other thread has the state, which the journal must outlast.
  void set_journal(Journal& journal) { journal_ = &journal; }

  // Applies a change, and then a DecideUpdate for each update that it has made ready.
  absl::StatusOr<Applied> Submit(Change change, const Caller& caller = {});
  // Applies an ExpireWriter for each writer that has waited too long.
  void Expire(Clock::time_point now);

 private:
  Shard& shard_;
  WriterRegistry writers_;
  Transition transition_{shard_, writers_};
  const Observer observer_;
  Journal* journal_ = nullptr;
};

}  // namespace embedshard::server
