#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "client/interruption.h"
#include "client/session.h"
#include "client/table.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "kernels/status_macros.h"
#include "proto/instance.h"

namespace embedshard::client {

template <typename Reply>
using Replies = std::vector<absl::StatusOr<Reply>>;

// Pauses the fleet, from Take on, for as long as it lives. ABORTED means that a shard has lost it.
class Lease {
 public:
  // A shard that restarts loses the lease, and a rolling restart may do that again and again.
  static constexpr int kAttempts = 8;

  explicit Lease(Session& session)
      : session_(session), interrupted_(session.options().interrupted) {}
  // A shard that this does not reach resumes by itself.
  ~Lease();

  uint64_t id() const { return id_; }
  void set_committed() { committed_ = true; }

  // Shard 0 settles races between clients.
  absl::StatusOr<Replies<v1::PauseResponse>> Take();

  // Lets the shards that lag finish the updates that others have. One that has lost the lease
  // meanwhile, as in a restart, may have gone further, and the rest must then follow it.
  absl::StatusOr<Replies<v1::PauseResponse>> CatchUp(Replies<v1::PauseResponse> paused);

  // Makes a call on every shard until all are done.
  template <typename Reply>
  absl::StatusOr<Replies<Reply>> Pursue(const char* method,
                                        const google::protobuf::MessageLite& request,
                                        const Progress& report) {
    while (!interrupted_()) {
      Replies<Reply> replies = session_.Broadcast<Reply>(method, request);
      ES_RETURN_IF_ERROR(FirstError(replies));
      v1::Progress all;
      all.set_done(true);
      for (const absl::StatusOr<Reply>& reply : replies) {
        const v1::Progress own = ProgressOf(*reply);
        all.set_done(all.done() && own.done());
        all.set_bytes(all.bytes() + own.bytes());
        all.set_total_bytes(all.total_bytes() + own.total_bytes());
      }
      if (report) report(all.bytes(), std::max(all.bytes(), all.total_bytes()));
      if (all.done()) return replies;
    }
    return Interrupted();
  }

 private:
  static v1::Progress ProgressOf(const v1::Progress& progress) { return progress; }
  static v1::Progress ProgressOf(const auto& reply) { return reply.progress(); }

  absl::StatusOr<Replies<v1::PauseResponse>> Pause(const v1::PauseRequest& request,
                                                   Clock::time_point until);

  Session& session_;
  Interruption interrupted_;
  const uint64_t id_ = NewInstance();
  bool committed_ = false;
};

}  // namespace embedshard::client
