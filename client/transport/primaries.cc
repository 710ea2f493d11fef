#include "client/transport/primaries.h"

#include <algorithm>
#include <memory>
#include <string>

#include "client/carriers/interruption.h"

namespace embedshard::client {
namespace {

// A copy that hangs costs each search this much. It must also cover opening a connection.
constexpr std::chrono::milliseconds kLongestSearch(400);

}  // namespace

int Primaries::Of(Endpoints shard) const {
  if (shard.count == 1) return shard.first;
  const MutexLock lock(mutex_);
  return shard.first + known_[shard.first].copy;
}

Primaries::Infos Primaries::Ask(std::span<const int> endpoints, std::chrono::milliseconds timeout,
                                absl::FunctionRef<bool(const Infos&)> enough) const {
  const std::string path = "/embedshard.v1.Replicas/GetReplicaInfo";
  const wire::RoundTrip round_trip{.path = path, .timeout = timeout};
  const v1::GetReplicaInfoRequest request;
  std::vector<v1::ReplicaInfo> replies(endpoints.size());
  std::vector<wire::Attempt> attempts(endpoints.size());
  std::vector<wire::Attempt*> all;
  for (size_t i = 0; i < endpoints.size(); ++i) {
    attempts[i] = {.endpoint = endpoints[i], .request = &request, .reply = &replies[i]};
    all.push_back(&attempts[i]);
  }
  wire::Traffic traffic;
  const std::unique_ptr<wire::Flight> flight = carrier_.Begin(round_trip, traffic);
  flight->Start(all);
  Infos infos(endpoints.size());
  for (size_t left = endpoints.size(); left > 0;) {
    const wire::Attempt* const ended = flight->Await(kInterruptionInterval);
    if (ended == nullptr) continue;
    --left;
    const size_t i = ended - attempts.data();
    infos[i] = ended->status.ok() ? absl::StatusOr<v1::ReplicaInfo>(replies[i]) : ended->status;
    if (enough(infos)) flight->Cancel();
  }
  return infos;
}

void Primaries::Locate(std::span<const Endpoints> shards, bool suspect) {
  std::vector<int> endpoints;
  std::vector<int> firsts;  // Of each one's shard.
  for (const Endpoints& shard : shards) {
    for (int endpoint = shard.first; endpoint < shard.first + shard.count; ++endpoint) {
      endpoints.push_back(endpoint);
      firsts.push_back(shard.first);
    }
  }
  const auto term_of = [](const absl::StatusOr<v1::ReplicaInfo>& info) {
    return info.ok() && info->role() == v1::ReplicaInfo::PRIMARY ? info->record().term() : 0;
  };
  MutexLock lock(mutex_);
  const int64_t sought = std::max<int64_t>(known_[firsts[0]].term + (suspect ? 0 : 1), 1);
  lock.unlock();
  const Infos infos = Ask(endpoints, kLongestSearch, [&](const Infos& so_far) {
    return shards.size() == 1 &&
           std::ranges::any_of(so_far, [&](const auto& info) { return term_of(info) >= sought; });
  });
  lock.lock();
  // Terms begin again if the arbiter's record is deleted, so one that has failed has no say.
  for (const Endpoints& shard : shards) {
    if (suspect) known_[shard.first].term = 0;
  }
  for (size_t i = 0; i < infos.size(); ++i) {
    Known& known = known_[firsts[i]];
    if (term_of(infos[i]) > known.term) known = {endpoints[i] - firsts[i], term_of(infos[i])};
  }
}

}  // namespace embedshard::client
