#include "client/transport/shared_memory_carrier.h"

#include <algorithm>

namespace embedshard::client {
namespace {

// Smaller payloads travel in their calls as quickly as in a shared buffer.
constexpr int64_t kLargestUnshared = int64_t{64} << 10;
constexpr std::chrono::seconds kBetweenQuestions(2);

}  // namespace

class SharedMemoryCarrier::Flight final : public wire::Flight {
 public:
  Flight(SharedMemoryCarrier& carrier, const wire::RoundTrip& round_trip, wire::Traffic& traffic)
      : carrier_(carrier),
        pools_(round_trip.pools),
        traffic_(traffic),
        other_(carrier.other_->Begin(round_trip, traffic)) {}

  void Start(std::span<wire::Attempt* const> attempts) override {
    for (wire::Attempt* attempt : attempts) {
      // After a failure a shard may still use a shared buffer, or may not know it any more.
      if (pools_ != nullptr && !attempt->retry) NameBuffers(*attempt);
    }
    other_->Start(attempts);
  }

  wire::Attempt* Await(std::chrono::nanoseconds patience) override {
    wire::Attempt* const attempt = other_->Await(patience);
    if (attempt == nullptr) return nullptr;
    if (attempt->status.ok() && attempt->envelope.has_reply_buffer()) {
      traffic_.shared_bytes += attempt->reply_bytes;
    }
    if (!wire::IsTransient(attempt->status)) return attempt;
    for (const wire::Payload* payload : {&attempt->payload, &attempt->reply_payload}) {
      if (payload->shared_name() != 0) payload->block->spoiled = true;
    }
    return attempt;
  }

  void Cancel() override { other_->Cancel(); }

 private:
  void NameBuffers(wire::Attempt& attempt) {
    if (attempt.payload.shared_name() != 0) {
      attempt.envelope.set_buffer(attempt.payload.shared_name());
      traffic_.shared_bytes += attempt.payload.size;
    }
    if (kernels::Loan buffer = carrier_.Borrow(attempt.endpoint, *pools_, attempt.reply_bytes)) {
      attempt.envelope.set_reply_buffer(buffer->shared_name);
      attempt.reply_payload = {std::move(buffer), attempt.reply_bytes};
    }
  }

  SharedMemoryCarrier& carrier_;
  wire::Pools* const pools_;
  wire::Traffic& traffic_;
  const std::unique_ptr<wire::Flight> other_;
};

void SharedMemoryCarrier::Accept(int endpoint, const SharingOffer& offer) {
  Peer& peer = peers_[endpoint];
  const MutexLock lock(peer.mutex);
  peer.link = peer.first_link = SharedLink::Connect(offer.socket, offer.gpu_uuid);
}

std::shared_ptr<SharedLink> SharedMemoryCarrier::LinkOf(int endpoint) {
  Peer& peer = peers_[endpoint];
  if (peer.first_link == nullptr) return nullptr;
  const MutexLock lock(peer.mutex);
  if (peer.link != nullptr && peer.link->alive()) return peer.link;
  if (peer.link != nullptr) peer.link->Trim();
  peer.link = nullptr;
  if (Clock::now() < peer.ask_again) return nullptr;
  if (const std::optional<SharingOffer> offer = ask_(endpoint)) {
    peer.link = SharedLink::Connect(offer->socket, offer->gpu_uuid);
  }
  peer.ask_again = Clock::now() + kBetweenQuestions;
  return peer.link;
}

kernels::Loan SharedMemoryCarrier::Borrow(int endpoint, wire::Pools& pools, int64_t size) {
  const std::shared_ptr<SharedLink> link = size > kLargestUnshared ? LinkOf(endpoint) : nullptr;
  return link != nullptr ? link->Borrow(pools.backend(), size) : nullptr;
}

absl::StatusOr<wire::Payload> SharedMemoryCarrier::NewPayload(int endpoint, wire::Pools& pools,
                                                              int64_t size) {
  if (kernels::Loan buffer = Borrow(endpoint, pools, size)) return wire::Payload{buffer, size};
  return other_->NewPayload(endpoint, pools, size);
}

bool SharedMemoryCarrier::SharesDevice(wire::Pools& pools) const {
  return std::ranges::all_of(peers_, [&](const Peer& peer) {
    return peer.first_link != nullptr && peer.first_link->SameDevice(pools.backend());
  });
}

std::unique_ptr<wire::Flight> SharedMemoryCarrier::Begin(const wire::RoundTrip& round_trip,
                                                         wire::Traffic& traffic) {
  return std::make_unique<Flight>(*this, round_trip, traffic);
}

}  // namespace embedshard::client
