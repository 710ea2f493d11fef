#include "client/routing/pending_lookup.h"

#include <utility>

#include "client/session/ride.h"

namespace embedshard::client {

void PendingLookup::Exchange(std::span<ShardCall> calls,
                             const std::function<bool()>* interrupted) const {
  CallOptions options = session_->OptionsFor("Shard/Lookup", &workspace());
  options.interrupted = interrupted;
  session_->transport().Exchange(options, calls);
}

absl::Status PendingLookup::Fetch(const std::function<bool()>* interrupted) {
  while (true) {
    if (session_->transport().outdated()) {
      ES_ASSIGN_OR_RETURN(session_, connection_.Current(interrupted));
      requests_.assign(session_->shard_count(), {});
      replies_.assign(requests_.size(), {});
      routed_ = Reroute();
    }
    ES_RETURN_IF_ERROR(routed_);
    std::vector<ShardCall> calls = Calls();
    Exchange(calls, interrupted);
    if (session_->transport().HasOutdated(calls)) continue;
    ES_RETURN_IF_ERROR(FirstError(calls));
    return Receive(calls);
  }
}

absl::Status PendingLookup::Hold(Ride& ride, const std::function<bool()>* interrupted) {
  ride.version = session_->version();
  std::vector<ShardCall> calls = Calls();
  for (size_t shard = 0; shard < calls.size(); ++shard) {
    requests_[shard].set_hold(true);
    ride.shards.push_back({.reply_bytes = std::exchange(calls[shard].reply_bytes, 0)});
  }
  Exchange(calls, interrupted);
  bool held = true;
  for (size_t shard = 0; shard < calls.size(); ++shard) {
    requests_[shard].clear_hold();
    requests_[shard].set_replaces(replies_[shard].ticket());
    ride.shards[shard].held = replies_[shard].ticket();
    held &= calls[shard].request == nullptr || replies_[shard].ticket() != 0;
  }
  ES_RETURN_IF_ERROR(FirstError(calls));
  if (held) ride.stage = Ride::Stage::kHeld;
  return absl::OkStatus();
}

absl::Status PendingLookup::FetchFrom(Ride& ride) {
  std::vector<ShardCall> calls(ride.shards.size());
  for (size_t shard = 0; shard < calls.size(); ++shard) {
    replies_[shard] = std::move(ride.shards[shard].reply);
    calls[shard].reply_payload = std::move(ride.shards[shard].payload);
  }
  return Receive(calls);
}

}  // namespace embedshard::client
