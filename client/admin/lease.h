#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "base/random_name.h"
#include "client/carriers/interruption.h"
#include "client/session/session.h"
#include "embedshard/v1/checkpoint.pb.h"

namespace embedshard::client {

// For shards that have caught up: DATA_LOSS, which says that `undone`, unless their histories
// agree.
absl::Status CheckNoHalfStep(const Replies<v1::PauseResponse>& paused, const char* undone);

// Pauses the namespace, from Take on, for as long as it lives. ABORTED means that a shard has lost
// it.
class Lease {
 public:
  // A shard that restarts loses the lease, and a rolling restart may do that again and again.
  static constexpr int kAttempts = 8;
  // An update that has reached one shard reaches the rest in far less, unless its trainer has died.
  static constexpr std::chrono::seconds kCatchUp{10};

  // The last two are as in PauseRequest.
  enum class Purpose : uint8_t { kCheckpoint, kResize, kExport };

  explicit Lease(Session& session, Purpose purpose = Purpose::kCheckpoint)
      : session_(session), interrupted_(session.options().interrupted), purpose_(purpose) {}
  ~Lease() { Release(); }

  uint64_t id() const { return id_; }
  void set_committed() { committed_ = true; }

  // Returns the checkpoints that shard 0 knows to be damaged. A shard that this does not reach
  // resumes by itself.
  std::vector<v1::CheckpointInfo> Release();

  // Waits for any other client's lease to end. Shard 0 settles races between clients.
  absl::StatusOr<Replies<v1::PauseResponse>> Take();

  // Lets the shards that lag finish the updates that others have. One that has lost the lease
  // meanwhile, as in a restart, may have gone further, and the rest must then follow it.
  // Those that have not caught up within `patience` say what they lack.
  absl::StatusOr<Replies<v1::PauseResponse>> CatchUp(Replies<v1::PauseResponse> paused,
                                                     std::chrono::milliseconds patience = kCatchUp);

  // For work that does not wait for a late update: heals, takes the lease, and lets all shards
  // catch up. `undone` is as for CheckNoHalfStep.
  absl::Status TakeAtOneStep(const char* undone);

 private:
  v1::PauseRequest NewRequest() const;
  // Returns whether there was one.
  absl::StatusOr<bool> AwaitOtherLease();
  // If shards are slow to catch up, it heals what a dead client may have left.
  absl::StatusOr<Replies<v1::PauseResponse>> Pause(const v1::PauseRequest& request,
                                                   Clock::time_point until);

  Session& session_;
  Interruption interrupted_;
  const Purpose purpose_;
  const uint64_t id_ = NewRandomName();
  bool committed_ = false;
  bool released_ = false;
};

}  // namespace embedshard::client
