// What a Fleet and its Tables share.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "client/session/pipeline.h"
#include "client/session/table_state.h"
#include "client/transport/transport.h"
#include "client/transport/workspace.h"
#include "embedshard/client/options.h"
#include "embedshard/client/shard_status.h"
#include "embedshard/v1/table.pb.h"
#include "wire/limits.h"

namespace embedshard::v1 {
class LookupRequest;
}  // namespace embedshard::v1

namespace embedshard::client {

struct Ride;

v1::TableRef RefOf(const TableState& table);

// Any thread may call it. Its transport is in the order of the shards.
class Session {
 public:
  // A writer with no job, through which an update or a write is applied once.
  struct LoneWriter {
    uint64_t id = 0;
    int64_t number = 1;
  };

  static absl::StatusOr<std::shared_ptr<Session>> Open(const FleetOptions& options);

  const FleetOptions& options() const { return options_; }
  Transport& transport() const { return *transport_; }
  Pipeline& pipeline() { return pipeline_; }
  int shard_count() const { return transport_->size(); }
  absl::StatusOr<Workspace*> WorkspaceOn(int gpu);

  // The least of the shards' limits.
  int64_t max_message_bytes() const { return max_message_bytes_; }
  wire::UpdateSize max_update() const { return max_update_; }
  // RESOURCE_EXHAUSTED if the shard would refuse a request, or its reply, of this size.
  absl::Status CheckSize(int shard, int64_t bytes, const char* what) const;

  // Learns which epoch the shards are in. Without `restores`, it takes up only the restarts of
  // shards that have never been restored, whose losses the tables' instances show.
  // That is for callers that change the fleet, so it also gives the fleet's name to shards that
  // lack it. FAILED_PRECONDITION if an address is no longer the shard that it was.
  absl::Status Refresh(bool restores);
  // DATA_LOSS if, when last asked, the shards did not hold the rows of one fleet.
  absl::Status CheckWhole() const;
  // That, and waits for the steps that have been begun.
  absl::Status CatchUp();

  // For work in pieces, between two of them: CANCELLED if the caller wants it to end.
  absl::Status CheckNotInterrupted() const;

  // True if every shard holds an update before any applies it.
  bool holds_updates() const { return holds_updates_; }
  // Set while what dead clients, or its own failures, have left held may be undecided.
  std::atomic<bool>& wants_healing() { return wants_healing_; }

  // True if a packed batch in this workspace can go to the shard as it is.
  bool SendsPacked(Workspace& workspace) const;
  // Says in the requests of one lookup that an update will follow, and numbers the lookup.
  void WantTickets(std::span<v1::LookupRequest> requests);

  // Counts what may have changed rows. Note a change once later lookups are sure to see it.
  int64_t changes() const { return changes_; }
  void NoteChange() { ++changes_; }
  // Has `then` called once, if it is still there, by the thread that next ends or begins a step.
  void AfterNextStep(std::weak_ptr<const std::function<void()>> then);
  void NoteStep();
  // True if the next step would take a ride that is offered now. It can take only one.
  bool WantsRide() const;
  void OfferRide(std::weak_ptr<Ride> ride);
  // For the thread that is about to send a step, and to note it. Null if none is on offer.
  std::shared_ptr<Ride> TakeRide();

  LoneWriter TakeLoneWriter();
  void ReturnLoneWriter(LoneWriter writer);

  // With the usual patience. `method` is as in "Shard/Lookup".
  CallOptions OptionsFor(const char* method, Workspace* workspace = nullptr) const;

  template <typename Reply>
  std::vector<absl::StatusOr<Reply>> Call(const char* method, const Requests& requests) const {
    return transport_->Ask<Reply>(OptionsFor(method), requests);
  }

  template <typename Reply>
  std::vector<absl::StatusOr<Reply>> Broadcast(const char* method,
                                               const google::protobuf::MessageLite& request) const {
    return Call<Reply>(method, Requests(shard_count(), &request));
  }

  template <typename Reply>
  absl::StatusOr<Reply> CallOne(int shard, const char* method,
                                const google::protobuf::MessageLite& request) const {
    Requests requests(shard_count(), nullptr);
    requests[shard] = &request;
    return std::move(Call<Reply>(method, requests)[shard]);
  }

 private:
  explicit Session(FleetOptions options);
  // `before` is what the client expected when it asked the shards.
  void TakeUp(const std::vector<ShardStatus>& shards, std::span<const Expectation> before,
              bool restores);
  absl::Status JoinFleet(const std::vector<ShardStatus>& shards) const;

  const FleetOptions options_;
  int64_t max_message_bytes_ = INT64_MAX;
  wire::UpdateSize max_update_{INT64_MAX, INT64_MAX};
  bool takes_packed_ = false;
  bool takes_rides_ = false;
  bool holds_updates_ = false;
  std::atomic<bool> wants_healing_ = true;
  const uint64_t source_;
  std::atomic<int64_t> lookups_ = 0;
  std::atomic<int64_t> changes_ = 0;

  mutable Mutex mutex_;
  std::map<int, std::unique_ptr<Workspace>> workspaces_ ABSL_GUARDED_BY(mutex_);
  absl::Status whole_ ABSL_GUARDED_BY(mutex_);
  std::vector<LoneWriter> lone_writers_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<const std::function<void()>>> after_step_ ABSL_GUARDED_BY(mutex_);
  std::weak_ptr<Ride> ride_ ABSL_GUARDED_BY(mutex_);

  std::unique_ptr<Transport> transport_;
  Pipeline pipeline_;
};

}  // namespace embedshard::client
