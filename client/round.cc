// Transport::Exchange. An attempt at a call uploads its payload if that is large, makes the call,
// and downloads its reply's payload if that is.
#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/fork.h"
#include "client/interruption.h"
#include "client/peer.h"
#include "client/stripes.h"
#include "embedshard/v1/tensor.pb.h"
#include "proto/instance.h"
#include "proto/shortage.h"
#include "proto/slices.h"

namespace embedshard::client {
namespace {

// Stripes cost a round trip. They pay once one thread would take longer than that over all of the
// shards' payloads, and never for one that is tiny.
constexpr int64_t kStripeFromTotalBytes = int64_t{512} << 10;
constexpr int64_t kStripeFromBytes = int64_t{64} << 10;

constexpr std::chrono::milliseconds kFirstBackoff(4);
constexpr std::chrono::milliseconds kLongestBackoff(500);
// A call that has lasted this long was with a live shard, or keepalive would have ended it.
constexpr std::chrono::minutes kLongWait(9);

// gRPC gives the last two for a connection that is closed under a call. A shard gives neither.
bool IsTransient(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsCancelled(status) || absl::IsUnknown(status);
}

}  // namespace

class Transport::Round {
 public:
  Round(Transport& transport, const Trip& trip, std::span<Call> calls)
      : transport_(transport),
        trip_(trip),
        interrupted_(trip.interrupted != nullptr ? *trip.interrupted : transport.interrupted()),
        expected_(transport.expectations()),
        legs_(calls.size()) {
    for (int shard = 0; shard < std::ssize(calls); ++shard) {
      Leg& leg = legs_[shard];
      leg.shard = shard;
      leg.call = &calls[shard];
      if (leg.call->request == nullptr) continue;
      leg.stage = Stage::kDue;
      request_bytes_ += leg.call->payload.size;
      reply_bytes_ += leg.call->reply_bytes;
    }
  }

  void Run() {
    while (Any(Stage::kDue) || Any(Stage::kCalling) || Any(Stage::kToDownload)) {
      StartDue();
      if (!Any(Stage::kCalling) && Any(Stage::kToDownload)) {
        Download();
      } else if (Any(Stage::kDue) || Any(Stage::kCalling)) {
        AwaitReply();
      }
      if (interrupted_()) Cancel();
    }
    if (trip_.workspace != nullptr) transport_.Count(statistics_);
  }

 private:
  enum class Stage : uint8_t { kDue, kCalling, kToDownload, kDone };

  struct Leg {
    int shard = 0;
    Call* call = nullptr;
    Stage stage = Stage::kDone;
    Clock::time_point due;
    std::optional<Clock::time_point> sent;
    int failures = 0;
    std::optional<Clock::time_point> give_up;
    v1::Envelope envelope;
    std::optional<RawCall> raw;
  };

  bool Any(Stage stage) const { return std::ranges::count(legs_, stage, &Leg::stage) > 0; }
  Peer& PeerOf(const Leg& leg) const { return *transport_.peers_[leg.shard]; }

  // After a failure a shard may still use a shared buffer, or may not know it any more.
  static bool Shares(const Leg& leg, const wire::Payload& payload) {
    return leg.failures == 0 && payload.shared_name() != 0;
  }

  void Finish(Leg& leg, const absl::Status& status) {
    leg.stage = Stage::kDone;
    leg.call->status = status;
    if (status.ok() || interrupted_.happened()) return;
    leg.call->status = {status.code(), absl::StrCat(PeerOf(leg).label, ": ", status.message())};
  }

  void Fail(Leg& leg, const absl::Status& status) {
    Call& call = *leg.call;
    if (absl::IsOutOfRange(status) && call.without_tickets) {
      std::exchange(call.without_tickets, nullptr)(call);
      leg.stage = Stage::kDue;
      return;
    }
    for (const wire::Payload* payload : {&call.payload, &call.reply_payload}) {
      if (payload->shared_name() != 0 && IsTransient(status)) payload->block->spoiled = true;
    }
    if (interrupted_.happened()) return Finish(leg, Interrupted());
    if (!IsTransient(status)) return Finish(leg, status);

    const Clock::time_point now = Clock::now();
    // A shard replaces old connections, even under a part that is waiting for other ranks.
    if (now - std::exchange(leg.sent, std::nullopt).value_or(now) > kLongWait &&
        trip_.writer != 0 && !absl::IsDeadlineExceeded(status)) {
      leg.give_up.reset();
    }
    if (!leg.give_up) leg.give_up = now + trip_.retry_timeout;
    if (now >= *leg.give_up) {
      // A part waits out a save, and gets back only the time that this has taken from it.
      if (trip_.writer == 0) return Finish(leg, status);
      const auto pause = transport_.PauseOf(leg.shard, trip_.retry_timeout);
      if (!pause) return Finish(leg, status);
      leg.give_up = now + std::min(*pause, trip_.retry_timeout);
    }
    // At a random time up to the backoff, so that clients which were refused together part ways.
    const std::chrono::nanoseconds backoff =
        std::min(kFirstBackoff * (1 << std::min(leg.failures++, 10)), kLongestBackoff);
    leg.due = now + backoff / 2 + std::chrono::nanoseconds(NewInstance() % (backoff.count() / 2));
    leg.stage = Stage::kDue;
    ++statistics_.retries;
  }

  void Cancel() {
    for (Leg& leg : legs_) {
      if (leg.stage == Stage::kCalling) {
        leg.raw->context.TryCancel();
      } else if (leg.stage != Stage::kDone) {
        Finish(leg, Interrupted());
      }
    }
  }

  // Fails the legs whose payloads do not get through.
  void Stripe(bool upload, std::span<Leg* const> legs) {
    std::vector<StripedPayload> payloads;
    for (const Leg* leg : legs) {
      payloads.push_back({&PeerOf(*leg).channels, leg->envelope.transfer(),
                          upload ? leg->call->payload : leg->call->reply_payload});
    }
    const Stopwatch moving(upload ? statistics_.upload_seconds : statistics_.download_seconds);
    MoveStripes({upload, trip_.writer, transport_.options_.connections, transport_.options_.timeout,
                 trip_.workspace->pools(), transport_.helpers_, std::ref(interrupted_)},
                payloads);
    for (size_t i = 0; i < legs.size(); ++i) {
      legs[i]->stage = upload ? Stage::kCalling : Stage::kDone;
      if (!payloads[i].status.ok()) Fail(*legs[i], payloads[i].status);
    }
  }

  // Chooses how the payloads travel.
  absl::Status Address(Leg& leg) {
    Call& call = *leg.call;
    v1::Envelope& envelope = leg.envelope = {};
    if (trip_.workspace == nullptr) return absl::OkStatus();
    envelope.set_size(call.payload.size);
    envelope.set_first_run(expected_[leg.shard].lineage.first);
    envelope.set_last_run(expected_[leg.shard].lineage.last);
    if (Shares(leg, call.payload)) {
      envelope.set_buffer(call.payload.shared_name());
    } else if (request_bytes_ >= kStripeFromTotalBytes && call.payload.size >= kStripeFromBytes) {
      envelope.set_transfer(NewInstance());
    }
    ES_ASSIGN_OR_RETURN(call.reply_payload,
                        leg.failures == 0
                            ? transport_.NewPayload(leg.shard, *trip_.workspace, call.reply_bytes)
                            : trip_.workspace->pools().NewPayload(call.reply_bytes));
    if (Shares(leg, call.reply_payload)) {
      envelope.set_reply_buffer(call.reply_payload.shared_name());
    } else if (reply_bytes_ >= kStripeFromTotalBytes && call.reply_bytes >= kStripeFromBytes) {
      envelope.set_reply_by_download(true);
    }
    (envelope.buffer() != 0 ? statistics_.shared_bytes : statistics_.sent_bytes) += envelope.size();
    return absl::OkStatus();
  }

  absl::Status Send(Leg& leg) {
    std::string message = leg.call->request->SerializeAsString();
    wire::HostBytes payload;
    if (trip_.workspace != nullptr) {
      wire::AppendEpoch(expected_[leg.shard].epoch, message);
      wire::AppendEnvelope(leg.envelope.SerializeAsString(), message);
      if (leg.envelope.transfer() == 0 && leg.envelope.buffer() == 0) {
        ES_ASSIGN_OR_RETURN(
            payload, trip_.workspace->pools().Read(leg.call->payload, 0, leg.call->payload.size));
      }
    }
    leg.sent = Clock::now();
    PeerOf(leg).channels.Start(0, trip_.path,
                               wire::ToBuffer(std::move(message), std::move(payload)),
                               trip_.timeout, leg.raw.emplace(), queue_, &leg);
    return absl::OkStatus();
  }

  void StartDue() {
    std::vector<Leg*> due;
    std::vector<Leg*> uploads;
    for (Leg& leg : legs_) {
      if (leg.stage != Stage::kDue || Clock::now() < leg.due) continue;
      leg.stage = Stage::kCalling;
      due.push_back(&leg);
      if (const absl::Status status = Address(leg); !status.ok()) {
        Finish(leg, status);
      } else if (leg.envelope.transfer() != 0) {
        uploads.push_back(&leg);
      }
    }
    if (!uploads.empty()) Stripe(/*upload=*/true, uploads);
    const Stopwatch calling(statistics_.call_seconds);
    for (Leg* leg : due) {
      if (leg->stage != Stage::kCalling) continue;
      const absl::Status status = RetryIfShort(Send(*leg), trip_.writer);
      if (!status.ok()) Fail(*leg, status);
    }
  }

  absl::Status Receive(Leg& leg) {
    Call& call = *leg.call;
    const wire::Pieces pieces(leg.raw->reply);
    const absl::StatusOr<wire::Frame> frame = wire::SplitFrame(pieces.views());
    const uint64_t buffer = leg.envelope.reply_buffer();
    v1::Envelope& envelope = leg.envelope;
    if (!frame.ok() || !call.reply->ParseFromString(frame->body) ||
        !envelope.ParseFromString(frame->envelope) || envelope.size() != call.reply_bytes ||
        (envelope.transfer() == 0 && buffer == 0 &&
         wire::TotalBytes(frame->payload) != call.reply_bytes)) {
      return absl::InternalError("its reply is not what was asked for");
    }
    if (const Expectation& expected = expected_[leg.shard];
        trip_.workspace != nullptr && envelope.last_run() != expected.lineage.last) {
      transport_.NoteLineage(leg.shard,
                             {expected.epoch, {envelope.first_run(), envelope.last_run()}});
    }
    const auto raise = [](double& slowest, double seconds) {
      slowest = std::max(slowest, seconds);
    };
    raise(statistics_.shard_queue_seconds, envelope.queue_seconds());
    raise(statistics_.shard_check_seconds, envelope.check_seconds());
    raise(statistics_.shard_kernel_seconds, envelope.kernel_seconds());
    (buffer != 0 ? statistics_.shared_bytes : statistics_.received_bytes) += call.reply_bytes;
    if (envelope.transfer() != 0 || buffer != 0 || call.reply_bytes == 0) return absl::OkStatus();
    return trip_.workspace->pools().Write(call.reply_payload, 0, frame->payload);
  }

  void AwaitReply() {
    const Stopwatch calling(statistics_.call_seconds);
    std::chrono::nanoseconds patience = kInterruptionInterval;
    for (const Leg& leg : legs_) {
      if (leg.stage == Stage::kDue) patience = std::min(patience, leg.due - Clock::now());
    }
    auto* const leg = static_cast<Leg*>(queue_.NextEagerly(std::max(patience, patience.zero())));
    if (leg == nullptr) return;
    absl::Status status = FromGrpc(leg->raw->status);
    if (status.ok()) status = Receive(*leg);
    if (!status.ok()) {
      leg->call->uncertain |= IsTransient(status) || absl::IsInternal(status);
      return Fail(*leg, status);
    }
    const bool more = leg->envelope.transfer() != 0 && leg->call->reply_bytes > 0;
    leg->stage = more ? Stage::kToDownload : Stage::kDone;
  }

  void Download() {
    std::vector<Leg*> downloads;
    for (Leg& leg : legs_) {
      if (leg.stage == Stage::kToDownload) downloads.push_back(&leg);
    }
    Stripe(/*upload=*/false, downloads);
  }

  Transport& transport_;
  const Trip& trip_;
  Interruption interrupted_;
  const std::vector<Expectation> expected_;
  ReplyQueue queue_;
  std::vector<Leg> legs_;
  int64_t request_bytes_ = 0;
  int64_t reply_bytes_ = 0;
  Statistics statistics_;
};

void Transport::Exchange(const Trip& trip, std::span<Call> calls) {
  if (const absl::Status usable = CheckNotForked(); !usable.ok()) {
    for (Call& call : calls) call.status = usable;
    return;
  }
  Round(*this, trip, calls).Run();
}

}  // namespace embedshard::client
