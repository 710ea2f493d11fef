#include "client/transport/grpc_carrier.h"

#include <deque>
#include <list>
#include <utility>

#include "base/random_name.h"
#include "base/status_macros.h"
#include "client/transport/channels.h"
#include "client/transport/frames.h"
#include "client/transport/interruption.h"
#include "client/transport/stripes.h"
#include "wire/shortage.h"
#include "wire/slices.h"

namespace embedshard::client {
namespace {

using wire::Attempt;

// Stripes cost a round trip. They pay once one thread would take longer than that over all of the
// shards' payloads, and never for one that is tiny.
bool WorthStriping(int64_t bytes, int64_t total_bytes) {
  return total_bytes >= (int64_t{512} << 10) && bytes >= (int64_t{64} << 10);
}

struct Connections {
  std::deque<Channels> shards;
  int count;  // To each.
  std::chrono::milliseconds stripe_timeout;
  // An update's upload and a prefetch's download may each want every connection.
  TaskQueue helpers{2 * count};
};

// An attempt uploads its payload if that is large, makes the call, and downloads its reply's
// payload if that is. Downloads wait for all replies, so that they can share the connections.
class GrpcFlight final : public wire::Flight {
 public:
  GrpcFlight(Connections& connections, const wire::RoundTrip& round_trip, wire::Traffic& traffic)
      : connections_(connections), round_trip_(round_trip), traffic_(traffic) {}

  void Start(std::span<Attempt* const> attempts) override {
    std::vector<Attempt*> uploads;
    for (Attempt* attempt : attempts) {
      attempt->status = ChooseWays(*attempt);
      if (attempt->status.ok() && attempt->envelope.transfer() != 0) uploads.push_back(attempt);
    }
    if (!uploads.empty()) Stripe(/*upload=*/true, uploads);
    const Stopwatch calling(traffic_.call_seconds);
    for (Attempt* attempt : attempts) {
      if (attempt->status.ok()) attempt->status = RetryIfShort(Send(*attempt), round_trip_.writer);
      if (!attempt->status.ok()) ended_.push_back(attempt);
    }
  }

  Attempt* Await(std::chrono::nanoseconds patience) override {
    if (ended_.empty() && calls_.empty() && !downloads_.empty()) {
      Stripe(/*upload=*/false, downloads_);
      ended_ = std::exchange(downloads_, {});
    }
    if (ended_.empty()) AwaitReply(patience);
    if (ended_.empty()) return nullptr;
    Attempt* const attempt = ended_.back();
    ended_.pop_back();
    return attempt;
  }

  void Cancel() override {
    for (Call& call : calls_) call.raw.context.TryCancel();
    for (Attempt* attempt : std::exchange(downloads_, {})) {
      attempt->status = Interrupted();
      ended_.push_back(attempt);
    }
  }

 private:
  struct Call {
    Attempt* attempt = nullptr;
    RawCall raw;
  };

  absl::Status ChooseWays(Attempt& attempt) {
    if (round_trip_.pools == nullptr) return absl::OkStatus();
    v1::Envelope& envelope = attempt.envelope;
    if (!envelope.has_reply_buffer()) {
      ES_ASSIGN_OR_RETURN(attempt.reply_payload,
                          round_trip_.pools->NewPayload(attempt.reply_bytes));
      if (WorthStriping(attempt.reply_bytes, round_trip_.reply_bytes)) {
        envelope.set_reply_by_download(true);
      }
    }
    if (envelope.buffer() != 0) return absl::OkStatus();
    if (WorthStriping(attempt.payload.size, round_trip_.request_bytes)) {
      envelope.set_transfer(NewRandomName());
    }
    traffic_.sent_bytes += attempt.payload.size;
    return absl::OkStatus();
  }

  void Stripe(bool upload, std::span<Attempt* const> attempts) {
    std::vector<StripedPayload> payloads;
    for (const Attempt* attempt : attempts) {
      payloads.push_back({&connections_.shards[attempt->endpoint],
                          (upload ? attempt->envelope : *attempt->reply_envelope).transfer(),
                          upload ? attempt->payload : attempt->reply_payload});
    }
    const Stopwatch moving(upload ? traffic_.upload_seconds : traffic_.download_seconds);
    MoveStripes({upload, round_trip_.writer, connections_.count, connections_.stripe_timeout,
                 *round_trip_.pools, connections_.helpers, round_trip_.interrupted},
                payloads);
    for (size_t i = 0; i < attempts.size(); ++i) attempts[i]->status = payloads[i].status;
  }

  absl::Status Send(Attempt& attempt) {
    std::string message = FrameOf(attempt, round_trip_);
    wire::HostBytes payload;
    if (round_trip_.pools != nullptr && attempt.envelope.transfer() == 0 &&
        attempt.envelope.buffer() == 0) {
      ES_ASSIGN_OR_RETURN(payload,
                          round_trip_.pools->Read(attempt.payload, 0, attempt.payload.size));
    }
    Call& call = calls_.emplace_back();
    call.attempt = &attempt;
    connections_.shards[attempt.endpoint].Start(
        0, round_trip_.path, wire::ToBuffer(std::move(message), std::move(payload)),
        round_trip_.timeout, call.raw, queue_, &call);
    return absl::OkStatus();
  }

  absl::Status Receive(const RawCall& raw, Attempt& attempt) {
    ES_RETURN_IF_ERROR(FromGrpc(raw.status));
    const wire::Pieces pieces(raw.reply);
    const bool shared = attempt.envelope.has_reply_buffer();
    ES_RETURN_IF_ERROR(ReadReply(pieces.views(), shared, round_trip_, attempt));
    if (!shared) traffic_.received_bytes += attempt.reply_bytes;
    return absl::OkStatus();
  }

  void AwaitReply(std::chrono::nanoseconds patience) {
    const Stopwatch calling(traffic_.call_seconds);
    const auto* const call = static_cast<Call*>(queue_.NextEagerly(patience));
    if (call == nullptr) return;
    Attempt& attempt = *call->attempt;
    Conclude(attempt, Receive(call->raw, attempt));
    calls_.remove_if([&](const Call& other) { return &other == call; });
    const bool more =
        attempt.status.ok() && attempt.reply_envelope->transfer() != 0 && attempt.reply_bytes > 0;
    (more ? downloads_ : ended_).push_back(&attempt);
  }

  Connections& connections_;
  const wire::RoundTrip& round_trip_;
  wire::Traffic& traffic_;
  ReplyQueue queue_;
  std::list<Call> calls_;
  std::vector<Attempt*> downloads_;
  std::vector<Attempt*> ended_;
};

class GrpcCarrier final : public wire::Carrier {
 public:
  GrpcCarrier(std::deque<Channels> shards, const FleetOptions& options)
      : connections_{std::move(shards), options.connections, options.timeout} {}

  absl::StatusOr<wire::Payload> NewPayload(int /*endpoint*/, wire::Pools& pools,
                                           int64_t size) override {
    return pools.NewPayload(size);
  }

  bool SharesDevice(wire::Pools& /*pools*/) const override { return false; }

  std::unique_ptr<wire::Flight> Begin(const wire::RoundTrip& round_trip,
                                      wire::Traffic& traffic) override {
    return std::make_unique<GrpcFlight>(connections_, round_trip, traffic);
  }

 private:
  Connections connections_;
};

}  // namespace

absl::StatusOr<GrpcWay> NewGrpcCarrier(const std::vector<std::string>& addresses,
                                       const FleetOptions& options) {
  ES_ASSIGN_OR_RETURN(const std::shared_ptr<const Dialer> dialer, Dialer::Make(options));
  std::deque<Channels> shards;
  for (const std::string& address : addresses) {
    ES_RETURN_IF_ERROR(dialer->CheckAddress(address));
    shards.emplace_back(dialer, address, options.connections);
  }
  return GrpcWay{std::make_unique<GrpcCarrier>(std::move(shards), options),
                 [dialer] { return dialer->authorization(); }};
}

}  // namespace embedshard::client
