#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/stopwatch.h"
#include "client/session/pipeline.h"
#include "client/session/table_state.h"
#include "client/transport/workspace.h"
#include "embedshard/client/options.h"
#include "embedshard/client/statistics.h"

namespace embedshard::v1 {
class LookupRequest;
}  // namespace embedshard::v1

namespace embedshard::client {

struct Ride;

// All of a client that outlasts a resize: its devices, and the order of its calls. Any thread may
// call it.
class Context {
 public:
  // A writer with no job, through which an update or a write is applied once.
  struct LoneWriter {
    uint64_t id = 0;
    int64_t number = 1;
  };

  explicit Context(FleetOptions options);

  const FleetOptions& options() const { return options_; }
  Pipeline& pipeline() { return pipeline_; }
  absl::StatusOr<Workspace*> WorkspaceOn(int gpu);
  // Whether it pays to send fewer bytes from there. The first answer stands, so that a resize does
  // not change how a batch is summed.
  bool BytesCost(Workspace& workspace, bool now);

  // For work in pieces, between two of them: CANCELLED if the caller wants it to end.
  absl::Status CheckNotInterrupted() const;

  // Set while what dead clients, or its own failures, have left held may be undecided.
  std::atomic<bool>& wants_healing() { return wants_healing_; }
  // Says in the requests of one lookup that an update will follow, and numbers the lookup.
  void WantTickets(std::span<v1::LookupRequest> requests);

  // Counts what may have changed rows. Note a change once later lookups are sure to see it.
  int64_t changes() const { return changes_; }
  void NoteChange() { ++changes_; }
  // Has `then` called once, if it is still there, by the thread that next ends or begins a step.
  void AfterNextStep(std::weak_ptr<const std::function<void()>> then);
  void NoteStep();
  TrainerTimes step_times() const;  // With no shards.

  // The next step can take only one ride.
  bool HasRide() const;
  void OfferRide(std::weak_ptr<Ride> ride);
  // For the thread that is about to send a step, and to note it. Null if none is on offer.
  std::shared_ptr<Ride> TakeRide();

  LoneWriter TakeLoneWriter();
  void ReturnLoneWriter(LoneWriter writer);

  // Keeps a handle's definition up to date with what the second is told. `version` is the layout's.
  void Track(const std::shared_ptr<TableState>& handle);
  void NoteDefinition(uint64_t instance, const TableDefinition& definition, int64_t version);
  int64_t redefinitions() const { return redefinitions_; }

  // For when the client takes up rows that its own updates have not made.
  void NoteRestore();
  int64_t restores() const { return restores_; }
  // For work of several round trips: FAILED_PRECONDITION if that count has changed.
  absl::Status CheckNoRestoreSince(int64_t restores) const;

 private:
  struct Known {
    TableDefinition definition;
    int64_t version = 0;
    std::vector<std::weak_ptr<TableState>> handles;
  };

  const FleetOptions options_;
  const uint64_t source_;
  std::atomic<bool> wants_healing_ = true;
  std::atomic<int64_t> lookups_ = 0;
  std::atomic<int64_t> changes_ = 0;
  std::atomic<int64_t> restores_ = 0;
  std::atomic<int64_t> redefinitions_ = 0;

  mutable Mutex mutex_;
  std::map<int, std::unique_ptr<Workspace>> workspaces_ ABSL_GUARDED_BY(mutex_);
  std::map<Workspace*, bool> bytes_cost_ ABSL_GUARDED_BY(mutex_);
  std::vector<LoneWriter> lone_writers_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<const std::function<void()>>> after_step_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Known> tables_ ABSL_GUARDED_BY(mutex_);  // By instance.
  TrainerTimes step_times_ ABSL_GUARDED_BY(mutex_);
  std::optional<Clock::time_point> last_step_ ABSL_GUARDED_BY(mutex_);
  std::weak_ptr<Ride> ride_ ABSL_GUARDED_BY(mutex_);
  Pipeline pipeline_;  // Last, as its tasks use the rest.
};

}  // namespace embedshard::client
