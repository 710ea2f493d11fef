#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <stop_token>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "embedshard/v1/shard.pb.h"
#include "server/arbiter/link.h"

namespace embedshard::server {

// Calls the members of a fleet. Any thread may call it.
class ShardLinks {
 public:
  ShardLinks(Dial dial, v1::Membership members)
      : dial_(std::move(dial)), members_(std::move(members)) {}

  // Tries again for as long as the call's timeout while the shard is down or busy, unless `stop` is
  // requested. A failure names the shard.
  absl::Status Call(int32_t shard, LinkCall call, const std::stop_token& stop);

 private:
  absl::StatusOr<std::shared_ptr<Link>> LinkTo(int32_t shard);

  const Dial dial_;
  const v1::Membership members_;
  Mutex mutex_;
  std::map<int32_t, std::shared_ptr<Link>> links_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::server
