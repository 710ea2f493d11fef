#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "embedshard/v1/tensor.pb.h"
#include "server/engine/shard.h"
#include "server/metrics/request_metrics.h"
#include "server/request/exchange.h"
#include "server/request/shared_buffers.h"
#include "server/request/transfers.h"
#include "wire/frame.h"

namespace embedshard::server {

// What every call draws on.
struct CallResources {
  Shard& shard;
  Budget& budget;
  Transfers& transfers;
  const SharedBuffers* shared_buffers;  // Null if the shard shares none.
};

// One call from its request's bytes to its reply's. Its handler sees messages, and payloads that
// the device can reach, however those travel. One thread at a time may call it.
class Call {
 public:
  Call(const CallResources& resources, RequestMetrics& metrics, Exchange exchange);

  Access access() const { return exchange_.access; }
  bool cancelled() const { return exchange_.cancelled(); }
  const std::optional<wire::Handover>& handover() const { return exchange_.handover; }
  // After PlaceReply: true if the client is another process on the shard's GPU.
  bool shares_gpu() const { return reply_buffer_ && !reply_buffer_->on_host; }
  Timing& timing() { return timing_; }

  // All of the request but its payload.
  absl::Status Parse(google::protobuf::Message& request);
  // OK if the shard has the rows that the client expects. It takes a client that expects any to
  // mean the present ones, so a second check fails if a restore has come between.
  absl::Status CheckCurrent();
  const Namespace& space() const { return space_; }
  absl::Status SetSpace(const Namespace& space);  // After Parse, and before all else.
  uint64_t epoch() const { return frame_.epoch; }
  // The `payload` field as it has arrived, until Receive.
  std::span<const std::string_view> pieces() const { return frame_.payload; }

  // Takes the request's payload, or makes one of its tensors' `data`. `writer` is as for Budget.
  absl::Status Receive(google::protobuf::Message& request, uint64_t writer = 0);
  // Frees it unread.
  void Discard();
  ChargedPayload& payload() { return request_; }

  // Gives matrices that have only a shape their room in the reply's payload, and describes each in
  // its tensor.
  absl::Status PlaceReply(std::span<MatrixView* const> matrices,
                          std::span<v1::Tensor* const> tensors);
  void DropReply() { reply_ = {}; }
  // For a reply whose payload is only bytes.
  void SetReplyBytes(wire::HostBytes bytes) { reply_bytes_ = std::move(bytes); }

  // For a reply that tells of a failure: the metrics and the log take the call to have failed.
  void NoteRefusal(const absl::Status& refusal) { refusal_ = refusal; }

  // One of these must be called, once.
  void Finish(google::protobuf::Message& reply);
  void Fail(const absl::Status& error);
  // As Finish, but if the payload cannot be delivered, the call goes on.
  absl::Status TryToFinish(google::protobuf::Message& reply);

 private:
  absl::Status Fetch(google::protobuf::Message& request, uint64_t writer);
  absl::StatusOr<kernels::Loan> FindBuffer(uint64_t name, int64_t size) const;
  absl::Status Deliver(google::protobuf::Message& reply, v1::Envelope& envelope);
  void End(const absl::Status& status, std::string message, int64_t sent_bytes);

  const CallResources& resources_;
  RequestMetrics& metrics_;
  Exchange exchange_;
  const Clock::time_point start_ = Clock::now();
  int64_t received_bytes_;
  bool is_part_ = false;  // Its request then has none of the lookups' budget.
  Namespace space_;
  Timing timing_;
  absl::Status refusal_;

  wire::Frame frame_;
  v1::Envelope envelope_;
  ChargedPayload request_;
  ChargedPayload reply_;
  kernels::Loan reply_buffer_;  // If the client has named one.
  wire::HostBytes reply_bytes_;
};

}  // namespace embedshard::server
