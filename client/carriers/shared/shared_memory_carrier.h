#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "base/stopwatch.h"
#include "client/carriers/shared/shared_link.h"
#include "wire/carrier.h"

namespace embedshard::client {

// Takes calls to shards on this host through mailboxes, and their payloads through shared buffers.
// Another carrier takes plain messages, retries, and all that is for another host or is refused
// here.
class SharedMemoryCarrier final : public wire::Carrier {
 public:
  // Gets a shard's new offer after its restart. It may make plain calls through this carrier.
  using Ask = std::function<std::optional<SharingOffer>(int endpoint)>;

  SharedMemoryCarrier(wire::Carrier& other, int endpoints, Ask ask,
                      std::function<std::string()> authorization)
      : other_(other),
        ask_(std::move(ask)),
        authorization_(std::move(authorization)),
        peers_(endpoints) {}

  // Does nothing if the shard is on another host. Call it before any other thread has the carrier.
  void Accept(int endpoint, const SharingOffer& offer);
  // For another copy of that shard, which is asked for its own offer once it serves.
  void AcceptLike(int endpoint, int accepted) {
    peers_[endpoint].first_link = peers_[accepted].first_link;
  }

  absl::StatusOr<wire::Payload> NewPayload(int endpoint, wire::Pools& pools, int64_t size) override;
  // As of Accept, so that a shard's restart does not change how a batch is summed.
  bool SharesDevice(wire::Pools& pools) const override;
  std::unique_ptr<wire::Flight> Begin(const wire::RoundTrip& round_trip,
                                      wire::Traffic& traffic) override;

 private:
  class Flight;

  struct Peer {
    std::shared_ptr<SharedLink> first_link;
    Mutex mutex;
    std::shared_ptr<SharedLink> link ABSL_GUARDED_BY(mutex);
    Clock::time_point ask_again ABSL_GUARDED_BY(mutex);
  };

  // Null unless the shard shares memory now.
  std::shared_ptr<SharedLink> LinkOf(int endpoint);

  wire::Carrier& other_;
  const Ask ask_;
  const std::function<std::string()> authorization_;
  std::vector<Peer> peers_;
};

}  // namespace embedshard::client
