// What saves, restores and resizes share.
#pragma once

#include <algorithm>
#include <functional>

#include "base/status_macros.h"
#include "client/admin/lease.h"
#include "embedshard/client/checkpoint.h"

namespace embedshard::client {

inline Checkpoint CheckpointOf(const v1::CheckpointInfo& info) {
  return {info.name(),
          info.time(),
          info.shard_count(),
          info.bytes(),
          info.written_bytes(),
          info.increments(),
          {info.steps().begin(), info.steps().end()},
          info.damage() + info.file_damage()};
}

inline v1::Progress ProgressOf(const v1::Progress& progress) { return progress; }
v1::Progress ProgressOf(const auto& reply) { return reply.progress(); }

// Makes the calls until all are done.
template <typename Reply>
absl::StatusOr<Replies<Reply>> Pursue(Transport& transport, const CallOptions& options,
                                      const Requests& requests, const Progress& report) {
  for (Interruption interrupted(options.interrupted != nullptr ? *options.interrupted
                                                               : transport.interrupted());
       !interrupted();) {
    Replies<Reply> replies = transport.Ask<Reply>(options, requests);
    ES_RETURN_IF_ERROR(FirstError(replies));
    v1::Progress all;
    all.set_done(true);
    for (size_t shard = 0; shard < replies.size(); ++shard) {
      if (requests[shard] == nullptr) continue;
      const v1::Progress own = ProgressOf(*replies[shard]);
      all.set_done(all.done() && own.done());
      all.set_bytes(all.bytes() + own.bytes());
      all.set_total_bytes(all.total_bytes() + own.total_bytes());
    }
    if (report) report(all.bytes(), std::max(all.bytes(), all.total_bytes()));
    if (all.done()) return replies;
  }
  return Interrupted();
}

// The same for one call on every shard. `ask` is as CallOptions::interrupted.
template <typename Reply>
absl::StatusOr<Replies<Reply>> Pursue(Session& session, const char* method,
                                      const google::protobuf::MessageLite& request,
                                      const Progress& report,
                                      const std::function<bool()>* ask = nullptr) {
  CallOptions options = session.OptionsFor(method);
  options.interrupted = ask;
  return Pursue<Reply>(session.transport(), options, Requests(session.shard_count(), &request),
                       report);
}

auto WhileLeasesEnd(auto attempt) {
  auto result = attempt();
  for (int n = 1; n < Lease::kAttempts && absl::IsAborted(result.status()); ++n) result = attempt();
  return result;
}

}  // namespace embedshard::client
