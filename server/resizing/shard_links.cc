#include "server/resizing/shard_links.h"

#include <thread>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "wire/carrier.h"

namespace embedshard::server {

absl::StatusOr<std::shared_ptr<Link>> ShardLinks::LinkTo(int32_t shard) {
  const MutexLock lock(mutex_);
  std::shared_ptr<Link>& link = links_[shard];
  if (link != nullptr) return link;
  if (dial_ == nullptr) return absl::FailedPreconditionError("this server cannot call others");
  ES_ASSIGN_OR_RETURN(link, dial_(members_.members(shard).address()));
  return link;
}

absl::Status ShardLinks::Call(int32_t shard, LinkCall call, const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kBetweenTries(10);
  call.interrupted = [&] { return stop.stop_requested(); };
  const absl::StatusOr<std::shared_ptr<Link>> link = LinkTo(shard);
  absl::Status status = link.status();
  for (const Clock::time_point until = Clock::now() + call.timeout; link.ok();
       std::this_thread::sleep_for(kBetweenTries)) {
    status = (*link)->Call(call);
    if (!wire::IsTransient(status) || stop.stop_requested() || Clock::now() >= until) break;
  }
  if (status.ok()) return status;
  return {status.code(), absl::StrFormat("calling shard %d: %s", shard, status.message())};
}

}  // namespace embedshard::server
