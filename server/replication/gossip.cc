#include "server/replication/gossip.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "base/log/log.h"

namespace embedshard::server {
namespace {

constexpr std::chrono::milliseconds kPeriod(100);
// A second failure confirms the first, which may have come of this process's own sleep.
constexpr std::chrono::milliseconds kBeforeSecondTry(10);
constexpr int kSecondTriesInATimeout = 4;

}  // namespace

absl::Status CheckSameShard(const v1::ReplicaInfo& own, const v1::ReplicaInfo& other) {
  if (own.shard_index() == other.shard_index() && own.copy().replica() != other.copy().replica()) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "copy %d of shard %d has met copy %d of shard %d; check --peers and --replica_index",
      own.copy().replica(), own.shard_index(), other.copy().replica(), other.shard_index()));
}

Gossip::Gossip(const ReplicaOptions& options, std::function<v1::ReplicaInfo()> own,
               std::function<void(const v1::ReplicaRecord&)> heard)
    : options_(options),
      own_(std::move(own)),
      heard_(std::move(heard)),
      sightings_(options.peers.size()) {
  for (int replica = 0; replica < std::ssize(options.peers); ++replica) {
    if (replica == options.index) continue;
    threads_.emplace_back([this, replica](const std::stop_token& stop) { Run(replica, stop); });
  }
}

Gossip::Sighting Gossip::Of(int replica) const {
  const MutexLock lock(mutex_);
  if (replica >= 0 && replica < std::ssize(sightings_)) return sightings_[replica];
  return {.failures = INT32_MAX, .failure = absl::NotFoundError("it is not in --peers")};
}

void Gossip::Hurry() {
  const MutexLock lock(mutex_);
  ++hurries_;
  hurried_.notify_all();
}

void Gossip::Run(int replica, const std::stop_token& stop) {
  MutexLock lock(mutex_);
  Sighting& sighting = sightings_[replica];
  while (!stop.stop_requested()) {
    const int64_t hurries = hurries_;
    const auto timeout =
        options_.failover_timeout / (sighting.failures == 1 ? kSecondTriesInATimeout : 1);
    lock.unlock();
    const Clock::time_point asked = Clock::now();
    const v1::ReplicaInfo own = own_();
    v1::ReplicaInfo other;
    absl::Status status =
        options_.peers[replica]->Call({"/embedshard.v1.Replicas/Gossip", own, other, timeout,
                                       [&] { return stop.stop_requested(); }});
    if (status.ok() && other.copy().replica() != replica) {
      status = absl::FailedPreconditionError(
          absl::StrFormat("%s is copy %d; give --peers in the order of --replica_index",
                          options_.peers[replica]->address(), other.copy().replica()));
    }
    lock.lock();
    if (status.ok()) {
      sighting = {other, asked};
    } else if (sighting.failure = status; !sighting.down()) {
      if (++sighting.failures == 1 && absl::IsDeadlineExceeded(status))
        sighting.silent_since = asked;
      const Level level =
          sighting.info.has_copy() || !absl::IsUnavailable(status) ? Level::kWarning : Level::kInfo;
      if (sighting.down()) Log(level, absl::StrFormat("copy %d does not answer", replica), status);
    }
    const auto pause = sighting.failures == 1 ? kBeforeSecondTry : kPeriod;
    lock.unlock();
    heard_(status.ok() ? other.record() : v1::ReplicaRecord());
    lock.lock();
    hurried_.wait_for(lock, stop, pause,
                      [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return hurries != hurries_; });
  }
}

}  // namespace embedshard::server
