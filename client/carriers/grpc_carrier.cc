#include "client/carriers/grpc_carrier.h"

#include <deque>
#include <list>
#include <utility>

#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "client/carriers/channels.h"
#include "client/carriers/frames.h"
#include "wire/shortage.h"
#include "wire/slices.h"

namespace embedshard::client {
namespace {

using wire::Attempt;

class GrpcFlight final : public wire::Flight {
 public:
  GrpcFlight(std::deque<Channel>& shards, const wire::RoundTrip& round_trip, wire::Traffic& traffic)
      : shards_(shards), round_trip_(round_trip), traffic_(traffic) {}

  void Start(std::span<Attempt* const> attempts) override {
    const Stopwatch calling(traffic_.call_seconds);
    for (Attempt* attempt : attempts) {
      attempt->status = RetryIfShort(Send(*attempt), round_trip_.writer);
      if (!attempt->status.ok()) unsent_.push_back(attempt);
    }
  }

  Attempt* Await(std::chrono::nanoseconds patience) override {
    if (!unsent_.empty()) {
      Attempt* const attempt = unsent_.back();
      unsent_.pop_back();
      return attempt;
    }
    const Stopwatch calling(traffic_.call_seconds);
    const auto* const call = static_cast<Call*>(queue_.Next(patience));
    if (call == nullptr) return nullptr;
    Attempt* const attempt = call->attempt;
    Conclude(*attempt, Receive(call->raw, *attempt));
    calls_.remove_if([&](const Call& other) { return &other == call; });
    return attempt;
  }

  void Cancel() override {
    for (Call& call : calls_) call.raw.context.TryCancel();
  }

 private:
  struct Call {
    Attempt* attempt = nullptr;
    RawCall raw;
  };

  absl::Status Send(Attempt& attempt) {
    wire::Pools* const pools = round_trip_.pools;
    wire::HostBytes payload;
    if (pools != nullptr && !attempt.envelope.has_reply_buffer()) {
      ES_ASSIGN_OR_RETURN(attempt.reply_payload, pools->NewPayload(attempt.reply_bytes));
    }
    if (pools != nullptr && attempt.envelope.buffer() == 0) {
      ES_ASSIGN_OR_RETURN(payload, pools->Read(attempt.payload, 0, attempt.payload.size));
      traffic_.sent_bytes += attempt.payload.size;
    }
    Call& call = calls_.emplace_back();
    call.attempt = &attempt;
    shards_[attempt.endpoint].Start(
        round_trip_.path, wire::ToBuffer(FrameOf(attempt, round_trip_), std::move(payload)),
        round_trip_.timeout, call.raw, queue_, &call);
    return absl::OkStatus();
  }

  absl::Status Receive(const RawCall& raw, Attempt& attempt) {
    ES_RETURN_IF_ERROR(FromGrpc(raw.status));
    const wire::Pieces pieces(raw.reply);
    const bool shared = attempt.envelope.has_reply_buffer();
    ES_RETURN_IF_ERROR(ReadReply(pieces.views(), shared, round_trip_, attempt));
    if (!shared) traffic_.received_bytes += attempt.reply_payload.size;
    return absl::OkStatus();
  }

  std::deque<Channel>& shards_;
  const wire::RoundTrip& round_trip_;
  wire::Traffic& traffic_;
  ReplyQueue queue_;
  std::list<Call> calls_;
  std::vector<Attempt*> unsent_;
};

class GrpcCarrier final : public wire::Carrier {
 public:
  explicit GrpcCarrier(std::deque<Channel> shards) : shards_(std::move(shards)) {}

  absl::StatusOr<wire::Payload> NewPayload(int /*endpoint*/, wire::Pools& pools,
                                           int64_t size) override {
    return pools.NewPayload(size);
  }

  bool SharesDevice(wire::Pools& /*pools*/) const override { return false; }

  std::unique_ptr<wire::Flight> Begin(const wire::RoundTrip& round_trip,
                                      wire::Traffic& traffic) override {
    return std::make_unique<GrpcFlight>(shards_, round_trip, traffic);
  }

 private:
  std::deque<Channel> shards_;
};

}  // namespace

absl::StatusOr<GrpcWay> NewGrpcCarrier(const std::vector<std::string>& addresses,
                                       const FleetOptions& options) {
  ES_ASSIGN_OR_RETURN(const std::shared_ptr<const Dialer> dialer, Dialer::Make(options));
  std::deque<Channel> shards;
  for (const std::string& address : addresses) {
    ES_RETURN_IF_ERROR(dialer->CheckAddress(address));
    shards.emplace_back(dialer, address);
  }
  return GrpcWay{std::make_unique<GrpcCarrier>(std::move(shards)),
                 [dialer] { return dialer->authorization(); }};
}

}  // namespace embedshard::client
