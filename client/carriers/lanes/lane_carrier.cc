#include "client/carriers/lanes/lane_carrier.h"

#include <algorithm>
#include <array>
#include <list>
#include <optional>
#include <utility>

#include "absl/strings/strip.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "client/carriers/fallback.h"
#include "client/carriers/frames.h"
#include "client/carriers/interruption.h"
#include "client/carriers/lanes/lane_crew.h"
#include "client/carriers/warning.h"
#include "kernels/cpu/runtime/host_limits.h"
#include "wire/limits.h"
#include "wire/shortage.h"

namespace embedshard::client {
namespace {

// How long a call waits for lanes that are being opened. It then makes do with what there is.
constexpr std::chrono::milliseconds kOpeningPatience(500);

}  // namespace

class LaneCarrier::Flight final : public wire::Flight {
 public:
  Flight(LaneCarrier& carrier, const wire::RoundTrip& round_trip, wire::Traffic& traffic)
      : carrier_(carrier),
        round_trip_(round_trip),
        traffic_(traffic),
        others_(carrier.other_, round_trip, traffic),
        crew_(carrier.helpers_, carrier.crew_) {}

  void Start(std::span<wire::Attempt* const> attempts) override {
    for (const wire::Attempt* attempt : attempts) {
      if (LanePool* const pool = PoolFor(*attempt)) pool->Prepare(LanesFor(*attempt));
    }
    const Clock::time_point deadline =
        Clock::now() + std::min(kOpeningPatience, round_trip_.timeout);
    std::vector<wire::Attempt*> others;
    std::vector<LaneJob> jobs;
    for (wire::Attempt* attempt : attempts) {
      if (!Begin(*attempt, deadline, jobs)) others.push_back(attempt);
    }
    others_.Start(others);
    crew_.Add(std::move(jobs));
  }

  wire::Attempt* Await(std::chrono::nanoseconds patience) override {
    bool by_lane = false;
    wire::Attempt* const attempt = others_.Await(patience, !calls_.empty(), [&](auto own_patience) {
      wire::Attempt* const own = AwaitOwn(own_patience);
      by_lane = own != nullptr;
      return own;
    });
    if (attempt != nullptr && !by_lane && attempt->status.ok()) NoteReached(*attempt);
    return attempt;
  }

  void Cancel() override {
    for (const Call& call : calls_) call.lanes->Abort(Interrupted());
    others_.Cancel();
  }

 private:
  struct Call {
    wire::Attempt* attempt;
    std::shared_ptr<LaneCall> lanes;
    Clock::time_point started = Clock::now();
  };

  LanePool* PoolFor(const wire::Attempt& attempt) const {
    const bool shared = attempt.envelope.buffer() != 0 || attempt.envelope.has_reply_buffer();
    return shared ? nullptr : carrier_.pools_[attempt.endpoint].get();
  }

  // Its share of the connections, as the other shards' lanes keep threads busy too.
  int LanesFor(const wire::Attempt& attempt) const {
    const int64_t bytes = attempt.payload.size + attempt.reply_bytes;
    const int64_t all = std::max(round_trip_.request_bytes + round_trip_.reply_bytes, bytes + 1);
    const int64_t fair = carrier_.connections_ * bytes / (all + 1) + 1;
    const int64_t useful = std::max(attempt.payload.size, attempt.reply_bytes) / wire::kLeastShare;
    return static_cast<int>(std::clamp<int64_t>(useful, 1, fair));
  }

  // False if the attempt must go the other way.
  bool Begin(wire::Attempt& attempt, Clock::time_point deadline, std::vector<LaneJob>& jobs) {
    LanePool* const pool = PoolFor(attempt);
    if (pool == nullptr) return false;
    LaneCall::Request request{.message = FrameOf(attempt, round_trip_),
                              .payload = attempt.payload,
                              .pools = round_trip_.pools};
    if (std::ssize(request.message) > wire::kLargestLaneMessage) return false;
    const absl::StatusOr<wire::Payload> room = round_trip_.pools->NewPayload(attempt.reply_bytes);
    if (!room.ok()) return false;
    std::vector<LanePool::Lease> lanes = pool->Take(LanesFor(attempt), deadline);
    if (lanes.empty()) return false;

    const auto count = static_cast<int>(lanes.size());
    const std::chrono::milliseconds keepalive = carrier_.keepalive_;
    request.reply_room = attempt.reply_payload = *room;
    request.longest_silence =
        keepalive + std::min(2 * keepalive, std::chrono::milliseconds(wire::kKeepaliveTimeoutMs));
    v1::LaneRequest& head = request.head;
    head.set_call(NewRandomName());
    head.set_lanes(count);
    head.set_payload_size(attempt.payload.size);
    head.set_reply_size(attempt.reply_bytes);
    head.set_writer(round_trip_.writer);
    head.set_authorization(carrier_.authorization_());
    head.set_heartbeat_ms(keepalive.count());
    head.set_path(round_trip_.path);
    head.set_message_size(std::ssize(request.message));
    const auto call =
        std::make_shared<LaneCall>(std::move(request), pool->shared_from_this(), std::move(lanes));
    for (int place = 0; place < count; ++place) jobs.emplace_back(call, place);
    calls_.push_back({&attempt, call});
    traffic_.sent_bytes += attempt.payload.size;
    return true;
  }

  wire::Attempt* AwaitOwn(std::chrono::nanoseconds patience) {
    auto ended = calls_.end();
    if (crew_.Work(patience, [&] {
          ended =
              std::ranges::find_if(calls_, [](const Call& call) { return call.lanes->ended(); });
          return ended != calls_.end();
        })) {
      wire::Attempt* const attempt = ended->attempt;
      Conclude(*attempt, Receive(*ended));
      calls_.erase(ended);
      return attempt;
    }
    for (const Call& call : calls_) {
      const auto age = std::chrono::floor<std::chrono::milliseconds>(Clock::now() - call.started);
      if (age >= round_trip_.timeout)
        call.lanes->Abort(absl::DeadlineExceededError("Deadline Exceeded"));
    }
    return nullptr;
  }

  absl::Status Receive(const Call& call) {
    const LaneCall& lanes = *call.lanes;
    wire::Attempt& attempt = *call.attempt;
    ES_RETURN_IF_ERROR(lanes.status());
    ES_RETURN_IF_ERROR(ReadReply({{std::string_view(lanes.reply())}}, true, round_trip_, attempt));
    if (lanes.has_payload() != (attempt.reply_payload.size > 0)) return wire::BadFrame();
    traffic_.received_bytes += attempt.reply_payload.size;
    const Clock::time_point sent = std::min(lanes.sent(), lanes.answered());
    // Calls overlap, so only the last to end counts.
    const std::array phases = {Seconds(sent - call.started), Seconds(lanes.answered() - sent),
                               Seconds(Clock::now() - lanes.answered())};
    traffic_.upload_seconds += phases[0] - counted_[0];
    traffic_.call_seconds += phases[1] - counted_[1];
    traffic_.download_seconds += phases[2] - counted_[2];
    counted_ = phases;
    return absl::OkStatus();
  }

  void NoteReached(const wire::Attempt& attempt) {
    LanePool* const pool = PoolFor(attempt);
    const std::optional<std::string> reason = pool != nullptr ? pool->NoteReached() : std::nullopt;
    if (!reason || carrier_.told_.exchange(true)) return;
    Notice(*reason + "; steps go by gRPC, which is slower");
  }

  LaneCarrier& carrier_;
  const wire::RoundTrip& round_trip_;
  wire::Traffic& traffic_;
  Fallback others_;
  LaneCrew crew_;
  std::list<Call> calls_;
  std::array<double, 3> counted_{};  // The seconds in sending, waiting and receiving.
};

LaneCarrier::LaneCarrier(wire::Carrier& other, std::vector<std::string> addresses,
                         const FleetOptions& options, std::function<std::string()> authorization)
    : other_(other),
      addresses_(std::move(addresses)),
      authorization_(std::move(authorization)),
      connections_(options.connections),
      crew_(std::min(options.connections, kernels::cpu::UsableCores())),
      keepalive_(options.keepalive),
      pools_(addresses_.size()),
      helpers_(2 * crew_) {}

absl::StatusOr<std::unique_ptr<LaneCarrier>> LaneCarrier::Make(
    wire::Carrier& other, std::vector<std::string> addresses, const FleetOptions& options,
    std::function<std::string()> authorization) {
  std::unique_ptr<LaneCarrier> carrier(
      new LaneCarrier(other, std::move(addresses), options, std::move(authorization)));
  const Credentials& given = options.credentials;
  if (given.tls_ca_file.empty()) return carrier;
  carrier->dialer_.tls_server_name = given.tls_server_name;
  ES_ASSIGN_OR_RETURN(
      carrier->dialer_.tls,
      wire::TlsSource::Open({given.tls_ca_file, given.tls_cert_file, given.tls_key_file}));
  return carrier;
}

void LaneCarrier::Accept(int endpoint) {
  // Of gRPC's own forms of an address, only this one is plainly a host and a port.
  const std::string address(absl::StripPrefix(addresses_[endpoint], "dns:///"));
  const absl::StatusOr<HostPort> host_port = ParseHostPort(address);
  if (!host_port.ok() || host_port->host == "unix" || host_port->host == "unix-abstract") return;
  // A pipelined step and a prefetch use the link at once, one in each direction.
  pools_[endpoint] = std::make_shared<LanePool>(dialer_, *host_port, 2 * connections_);
}

std::unique_ptr<wire::Flight> LaneCarrier::Begin(const wire::RoundTrip& round_trip,
                                                 wire::Traffic& traffic) {
  if (round_trip.pools == nullptr) return other_.Begin(round_trip, traffic);
  return std::make_unique<Flight>(*this, round_trip, traffic);
}

}  // namespace embedshard::client
