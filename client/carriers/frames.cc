#include "client/carriers/frames.h"

#include "wire/frame.h"
#include "wire/shortage.h"

namespace embedshard::client {

std::string FrameOf(const wire::Attempt& attempt, const wire::RoundTrip& round_trip) {
  std::string message = attempt.request->SerializeAsString();
  if (!round_trip.space.empty()) wire::AppendSpace(round_trip.space, message);
  if (round_trip.pools != nullptr) {
    wire::AppendEpoch(attempt.epoch, message);
    wire::AppendEnvelope(attempt.envelope.SerializeAsString(), message);
  }
  return message;
}

absl::Status ReadReply(std::span<const std::string_view> pieces, bool elsewhere,
                       const wire::RoundTrip& round_trip, wire::Attempt& attempt) {
  const absl::StatusOr<wire::Frame> frame = wire::SplitFrame(pieces);
  v1::Envelope envelope;
  const bool parsed = frame.ok() && attempt.reply->ParseFromString(frame->body) &&
                      envelope.ParseFromString(frame->envelope);
  if (parsed && attempt.reply_may_be_bare && envelope.size() == 0) {
    attempt.reply_bytes = 0;
    attempt.reply_payload = {};
  }
  if (!parsed || envelope.size() != attempt.reply_bytes ||
      (!elsewhere && wire::TotalBytes(frame->payload) != attempt.reply_bytes)) {
    return absl::InternalError("its reply is not what was asked for");
  }
  attempt.reply_envelope = envelope;
  if (elsewhere || attempt.reply_bytes == 0) return absl::OkStatus();
  // The shard may have applied a part, so this must not look like its refusal.
  return RetryIfShort(round_trip.pools->Write(attempt.reply_payload, 0, frame->payload));
}

}  // namespace embedshard::client
