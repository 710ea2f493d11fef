#include "client/carriers/shared/shared_memory_carrier.h"

#include <algorithm>
#include <map>

#include "base/status_macros.h"
#include "client/carriers/fallback.h"
#include "client/carriers/frames.h"
#include "client/carriers/shared/mailbox_calls.h"
#include "wire/shortage.h"

namespace embedshard::client {
namespace {

// Smaller payloads travel in their calls as quickly as in a shared buffer.
constexpr int64_t kLargestUnshared = int64_t{64} << 10;
constexpr std::chrono::seconds kBetweenQuestions(2);

// Null unless a payload of this size is to be shared.
kernels::Loan Borrow(SharedLink& link, wire::Pools& pools, int64_t size) {
  return size > kLargestUnshared ? link.Borrow(pools.backend(), size) : nullptr;
}

// False for a GPU that is not the shard's. Its payloads are copied to and from pinned buffers.
bool WorksInPlace(const SharedLink& link, wire::Pools& pools) {
  return pools.backend().is_host() || link.SameDevice(pools.backend());
}

}  // namespace

class SharedMemoryCarrier::Flight final : public wire::Flight {
 public:
  Flight(SharedMemoryCarrier& carrier, const wire::RoundTrip& round_trip, wire::Traffic& traffic)
      : carrier_(carrier),
        round_trip_(round_trip),
        traffic_(traffic),
        mail_(round_trip, traffic),
        others_(carrier.other_, round_trip, traffic) {}

  void Start(std::span<wire::Attempt* const> attempts) override {
    std::vector<wire::Attempt*> others;
    for (wire::Attempt* attempt : attempts) {
      // After a failure a shard may still use a shared buffer, or may not know it any more.
      const std::shared_ptr<SharedLink> link = round_trip_.pools != nullptr && !attempt->retry
                                                   ? carrier_.LinkOf(attempt->endpoint)
                                                   : nullptr;
      if (link != nullptr) NameBuffers(*attempt, *link);
      if (link == nullptr || !mail_.Start(*attempt, link, carrier_.authorization_())) {
        others.push_back(attempt);
      }
    }
    others_.Start(others);
  }

  wire::Attempt* Await(std::chrono::nanoseconds patience) override {
    wire::Attempt* const attempt =
        others_.Await(patience, !mail_.empty(), [&](auto own) { return mail_.Await(own); });
    if (attempt != nullptr) Settle(*attempt);
    return attempt;
  }

  void Cancel() override {
    mail_.Cancel();
    others_.Cancel();
  }

 private:
  void NameBuffers(wire::Attempt& attempt, SharedLink& link) {
    wire::Pools& pools = *round_trip_.pools;
    const wire::Payload& payload = attempt.payload;
    kernels::Loan shared = payload.shared_name() != 0 ? payload.block : nullptr;
    if (shared == nullptr && !WorksInPlace(link, pools)) {
      const Stopwatch copying(traffic_.upload_seconds);
      shared = Borrow(link, pools, payload.size);
      if (shared && !pools.backend().CopyNow(payload.data(), shared->data(), payload.size).ok()) {
        shared = nullptr;
      }
    }
    if (shared != nullptr) {
      attempt.envelope.set_buffer(shared->shared_name);
      traffic_.shared_bytes += payload.size;
      requests_[&attempt] = std::move(shared);
    }
    if (kernels::Loan buffer = Borrow(link, pools, attempt.reply_bytes)) {
      attempt.envelope.set_reply_buffer(buffer->shared_name);
      attempt.reply_payload = {std::move(buffer), attempt.reply_bytes};
    }
  }

  absl::Status BringToDevice(wire::Payload& payload) const {
    wire::Pools& pools = *round_trip_.pools;
    if (payload.block->on_host == pools.backend().is_host()) return absl::OkStatus();
    const Stopwatch copying(traffic_.download_seconds);
    ES_ASSIGN_OR_RETURN(const wire::Payload own, pools.NewPayload(payload.size));
    ES_RETURN_IF_ERROR(pools.backend().CopyNow(payload.data(), own.data(), payload.size));
    payload = own;
    return absl::OkStatus();
  }

  void Settle(wire::Attempt& attempt) {
    const auto request = requests_.extract(&attempt);
    if (attempt.status.ok() && attempt.reply_payload.shared_name() != 0) {
      traffic_.shared_bytes += attempt.reply_bytes;
      Conclude(attempt, RetryIfShort(BringToDevice(attempt.reply_payload)));
    }
    if (!wire::IsTransient(attempt.status)) return;
    if (request) request.mapped()->spoiled = true;
    if (attempt.reply_payload.shared_name() != 0) attempt.reply_payload.block->spoiled = true;
  }

  SharedMemoryCarrier& carrier_;
  const wire::RoundTrip& round_trip_;
  wire::Traffic& traffic_;
  MailboxCalls mail_;
  Fallback others_;
  std::map<const wire::Attempt*, kernels::Loan> requests_;  // The buffers that they have named.
};

void SharedMemoryCarrier::Accept(int endpoint, const SharingOffer& offer) {
  Peer& peer = peers_[endpoint];
  const MutexLock lock(peer.mutex);
  peer.link = peer.first_link = SharedLink::Connect(offer);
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
    peer.link = SharedLink::Connect(*offer);
  }
  peer.ask_again = Clock::now() + kBetweenQuestions;
  return peer.link;
}

absl::StatusOr<wire::Payload> SharedMemoryCarrier::NewPayload(int endpoint, wire::Pools& pools,
                                                              int64_t size) {
  const std::shared_ptr<SharedLink> link = size > kLargestUnshared ? LinkOf(endpoint) : nullptr;
  if (link != nullptr && WorksInPlace(*link, pools)) {
    if (kernels::Loan buffer = Borrow(*link, pools, size)) return wire::Payload{buffer, size};
  }
  return other_.NewPayload(endpoint, pools, size);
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
