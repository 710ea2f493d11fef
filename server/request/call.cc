#include "server/request/call.h"

#include <array>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "server/request/decode.h"
#include "wire/checkpoint_name.h"
#include "wire/limits.h"
#include "wire/shortage.h"
#include "wire/tensor_codec.h"

namespace embedshard::server {

Call::Call(const CallResources& resources, RequestMetrics& metrics, Exchange exchange)
    : resources_(resources),
      metrics_(metrics),
      exchange_(std::move(exchange)),
      received_bytes_(wire::TotalBytes(exchange_.request) +
                      (exchange_.landed ? exchange_.landed->size : 0)) {}

absl::Status Call::Parse(google::protobuf::Message& request) {
  timing_.queue = Seconds(Clock::now() - start_);
  ES_ASSIGN_OR_RETURN(frame_, wire::SplitFrame(exchange_.request));
  const int64_t size = frame_.has_envelope ? std::ssize(frame_.body) : received_bytes_;
  if (const int64_t limit = resources_.shard.limits().message_bytes; size > limit) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the message has %d bytes, which is larger than max %d (--max_message_bytes)", size,
        limit));
  }
  if (!request.ParseFromString(std::exchange(frame_.body, {})) ||
      !envelope_.ParseFromString(frame_.envelope) || envelope_.size() < 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the request is not a %s", request.GetTypeName()));
  }
  if (exchange_.landed &&
      (!frame_.has_envelope || !frame_.payload.empty() || envelope_.transfer() != 0 ||
       envelope_.reply_by_download() || envelope_.buffer() != 0 || envelope_.has_reply_buffer())) {
    return absl::InvalidArgumentError(
        "a call on a lane needs an envelope, and its payloads cannot travel in any other way");
  }
  return absl::OkStatus();
}

absl::Status Call::SetSpace(const Namespace& space) {
  space_ = space;
  return space == kEveryNamespace ? absl::OkStatus() : CheckNamespace(space);
}

absl::Status Call::CheckCurrent() {
  const Shard& shard = resources_.shard;
  if (frame_.epoch == 0) frame_.epoch = shard.epoch(space());
  ES_RETURN_IF_ERROR(shard.CheckCurrent(frame_.epoch, space()));
  if (const ShardId id = shard.id(); !id.is_member()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "it is shard %d, and the fleet has %d shards: it has left, or has yet to join", id.index,
        id.count));
  }
  return shard.CheckNotRolledBack({envelope_.first_run(), envelope_.last_run()});
}

absl::StatusOr<kernels::Loan> Call::FindBuffer(uint64_t name, int64_t size) const {
  const SharedBuffers* const buffers = resources_.shared_buffers;
  kernels::Loan buffer = buffers != nullptr ? buffers->Find(name) : nullptr;
  if (buffer == nullptr) return absl::UnavailableError("the shared buffer is unknown");
  if (size <= buffer->size()) return buffer;
  return absl::InvalidArgumentError(absl::StrFormat(
      "a payload of %d bytes does not fit its shared buffer of %d", size, buffer->size()));
}

absl::Status Call::Fetch(google::protobuf::Message& request, uint64_t writer) {
  Shard& shard = resources_.shard;
  const int64_t size = envelope_.size();
  const auto keep = [&](absl::StatusOr<wire::Payload> payload) {
    if (payload.ok()) request_.payload = *payload;
    return RetryIfShort(payload.status(), writer);
  };
  if (exchange_.handover) {
    request_.payload = std::exchange(exchange_.handover->request, {});
    request_.payload.handed_over = true;
    ES_ASSIGN_OR_RETURN(request_.charge, resources_.budget.Admit(writer, 0));
  } else if (exchange_.landed) {
    ES_ASSIGN_OR_RETURN(request_, std::exchange(exchange_.landed->request, ChargedPayload()));
  } else if (envelope_.transfer() != 0) {
    ES_ASSIGN_OR_RETURN(request_, resources_.transfers.Take(envelope_.transfer()));
  } else if (envelope_.buffer() != 0) {
    ES_ASSIGN_OR_RETURN(request_.payload.block, FindBuffer(envelope_.buffer(), size));
    ES_ASSIGN_OR_RETURN(request_.charge, resources_.budget.Admit(writer, 0));
    request_.payload.size = size;
    if (request_.payload.block->on_host && !shard.backend().is_host()) {
      ES_RETURN_IF_ERROR(keep(Unshared(request_.payload, shard, timing_)));
    }
  } else if (frame_.has_envelope) {
    const Stopwatch copying(timing_.copy);
    ES_ASSIGN_OR_RETURN(request_, resources_.transfers.Admit(writer, wire::TotalBytes(pieces())));
    ES_RETURN_IF_ERROR(RetryIfShort(shard.pools().Write(request_.payload, 0, pieces()), writer));
  } else {
    const Stopwatch copying(timing_.copy);
    ES_ASSIGN_OR_RETURN(request_.charge, resources_.budget.Admit(writer, received_bytes_));
    return keep(wire::Pack(request, shard.pools()));
  }
  if (request_.payload.size == size) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "the payload has %d bytes, but its envelope says %d", request_.payload.size, size));
}

absl::Status Call::Receive(google::protobuf::Message& request, uint64_t writer) {
  is_part_ = writer != 0;
  const absl::Status status = resources_.shard.Watch(Fetch(request, writer));
  envelope_.clear_transfer();
  Discard();
  return status;
}

void Call::Discard() {
  if (envelope_.transfer() != 0) resources_.transfers.Take(envelope_.transfer()).IgnoreError();
  frame_.payload.clear();
  exchange_.request.clear();
  exchange_.request_owner.reset();
  if (exchange_.handover) exchange_.handover->request = {};
  if (exchange_.landed) exchange_.landed->request = ChargedPayload();
}

absl::Status Call::PlaceReply(std::span<MatrixView* const> matrices,
                              std::span<v1::Tensor* const> tensors) {
  Shard& shard = resources_.shard;
  wire::PayloadLayout layout;
  for (size_t i = 0; i < matrices.size(); ++i) layout.AddMatrix(*matrices[i], *tensors[i]);
  if (envelope_.has_reply_buffer()) {
    ES_ASSIGN_OR_RETURN(reply_buffer_, FindBuffer(envelope_.reply_buffer(), layout.size()));
  }
  const bool in_place = reply_buffer_ && reply_buffer_->on_host == shard.backend().is_host();
  if (exchange_.handover) {
    reply_.payload = exchange_.handover->reply;
    if (reply_.payload.size != layout.size()) {
      return absl::InvalidArgumentError("the room that was handed over is not of the reply's size");
    }
  } else if (in_place) {
    reply_.payload = {reply_buffer_, layout.size()};
  } else {
    const int64_t own =
        is_part_ ? 0 : std::max({request_.payload.size, received_bytes_, Budget::kLeastCharge});
    ES_ASSIGN_OR_RETURN(reply_.charge, resources_.budget.Admit(0, layout.size(), own));
    ES_ASSIGN_OR_RETURN(reply_.payload, shard.pools().NewPayload(layout.size()));
  }

  for (size_t i = 0; i < matrices.size(); ++i) {
    if (tensors[i]->size() == 0) continue;
    matrices[i]->data = reply_.payload.data() + tensors[i]->offset();
    if (exchange_.handover) continue;
    // What the block held before may have been another client's.
    static constexpr std::array<char, wire::kTensorAlignment> kZeros{};
    const int64_t end = tensors[i]->offset() + tensors[i]->size();
    const std::string_view gap(kZeros.data(), wire::Aligned(end) - end);
    ES_RETURN_IF_ERROR(shard.Watch(shard.pools().Write(reply_.payload, end, {&gap, 1})));
  }
  return absl::OkStatus();
}

absl::Status Call::Deliver(google::protobuf::Message& reply, v1::Envelope& envelope) {
  Shard& shard = resources_.shard;
  const wire::Payload payload = reply_.payload;
  envelope.set_size(payload.size);
  if (payload.size == 0 || exchange_.handover) return absl::OkStatus();
  if (exchange_.landed) {
    *exchange_.landed->reply = std::move(reply_);
    return absl::OkStatus();
  }
  const Stopwatch copying(timing_.copy);
  if (!frame_.has_envelope) return wire::Unpack(payload, shard.pools(), reply);
  if (reply_buffer_ != nullptr) {
    envelope.set_buffer(reply_buffer_->shared_name);
    if (payload.block == reply_buffer_) return absl::OkStatus();
    return shard.backend().CopyNow(payload.data(), reply_buffer_->data(), payload.size);
  }
  if (envelope_.reply_by_download()) {
    envelope.set_transfer(resources_.transfers.Offer(std::move(reply_)));
    return absl::OkStatus();
  }
  ES_ASSIGN_OR_RETURN(reply_bytes_, ReadCharged(reply_, 0, payload.size, shard.pools()));
  return absl::OkStatus();
}

void Call::Finish(google::protobuf::Message& reply) {
  if (const absl::Status status = TryToFinish(reply); !status.ok()) Fail(status);
}

absl::Status Call::TryToFinish(google::protobuf::Message& reply) {
  v1::Envelope envelope;
  ES_RETURN_IF_ERROR(resources_.shard.Watch(Deliver(reply, envelope)));
  std::string message = reply.SerializeAsString();
  if (frame_.has_envelope) {
    const wire::Lineage lineage = resources_.shard.lineage();
    envelope.set_first_run(lineage.first);
    envelope.set_last_run(lineage.last);
    envelope.set_queue_seconds(static_cast<float>(timing_.queue));
    envelope.set_copy_seconds(static_cast<float>(timing_.copy));
    envelope.set_check_seconds(static_cast<float>(timing_.check));
    envelope.set_kernel_seconds(static_cast<float>(timing_.kernel));
    wire::AppendEnvelope(envelope.SerializeAsString(), message);
  }
  if (timing_.copy + timing_.check + timing_.kernel > 0) metrics_.RecordPhases(timing_);
  const int64_t sent = std::ssize(message) + std::ssize(reply_bytes_.bytes) +
                       (exchange_.landed ? envelope.size() : 0);
  End(absl::OkStatus(), std::move(message), sent);
  return absl::OkStatus();
}

void Call::Fail(const absl::Status& error) {
  reply_bytes_ = {};
  End(error, "", 0);
}

void Call::End(const absl::Status& status, std::string message, int64_t sent_bytes) {
  Discard();
  request_ = reply_ = {};
  exchange_.handover.reset();
  const absl::Status& outcome = status.ok() ? refusal_ : status;
  metrics_.Record(outcome.code(), Seconds(Clock::now() - start_), received_bytes_, sent_bytes);
  // A client follows a resize by itself.
  if (!outcome.ok() && !absl::IsAborted(status) && exchange_.caller) {
    metrics_.failures().Note(outcome, exchange_.caller, Clock::now());
  }
  exchange_.finish(status, std::move(message), std::move(reply_bytes_));
}

}  // namespace embedshard::server
