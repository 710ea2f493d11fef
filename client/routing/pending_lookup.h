#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "base/status_macros.h"
#include "client/session/connection.h"
#include "client/session/session.h"
#include "client/transport/workspace.h"
#include "embedshard/client/fleet.h"
#include "embedshard/v1/shard.pb.h"

namespace embedshard::client {

// A lookup whose ids have been checked and copied. The rest is in two stages, so that the first can
// go on in the background. One thread at a time may call it.
class PendingLookup {
 public:
  // The connection must outlive it.
  explicit PendingLookup(Connection& connection)
      : connection_(connection),
        session_(connection.session()),
        requests_(session_->shard_count()),
        replies_(requests_.size()) {}
  virtual ~PendingLookup() = default;

  virtual absl::Status CheckOutputs(std::span<const MatrixView> outputs) const = 0;
  // May be called again, for newer rows. `interrupted` is as in CallOptions.
  absl::Status Fetch(const std::function<bool()>* interrupted);
  // The same in two halves. The first sends the ids, and the second needs a ride that has arrived.
  absl::Status Hold(Ride& ride, const std::function<bool()>* interrupted);
  absl::Status FetchFrom(Ride& ride);
  // The outputs have passed CheckOutputs.
  virtual absl::Status Finish(std::span<const MatrixView> outputs, uintptr_t stream) = 0;
  // Both stages, for a caller that has the outputs already.
  virtual absl::Status FetchInto(std::span<const MatrixView> outputs, uintptr_t stream) {
    ES_RETURN_IF_ERROR(Fetch(nullptr));
    return Finish(outputs, stream);
  }

  // Lets Finish return before the outputs are written, which is then in the order of its stream.
  void FinishInStreamOrder() { in_stream_order_ = true; }

  virtual std::vector<SavedFeature> saved() const = 0;
  virtual Workspace& workspace() const = 0;

 protected:
  // One for each shard, of its request and reply.
  virtual std::vector<ShardCall> Calls() = 0;
  // Checks the replies, and takes their payloads.
  virtual absl::Status Receive(std::span<ShardCall> calls) = 0;
  // Makes the requests anew, for the session that has followed a resize.
  virtual absl::Status Reroute() = 0;

  void Exchange(std::span<ShardCall> calls, const std::function<bool()>* interrupted) const;

  Connection& connection_;
  std::shared_ptr<Session> session_;
  bool in_stream_order_ = false;
  std::vector<v1::LookupRequest> requests_;  // These two have one for each shard.
  std::vector<v1::LookupResponse> replies_;

 private:
  absl::Status routed_;
};

}  // namespace embedshard::client
