#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/lanes/lane_call.h"
#include "wire/lanes/frames.h"
#include "wire/lanes/pump.h"

namespace embedshard::server {

// What all of a shard's lanes use.
struct LaneResources {
  ServiceDoor& door;
  Shard& shard;
  Transfers& transfers;
  wire::TlsSource* tls;  // Null if there is no TLS.
  LaneCalls calls;
};

// The shard's end of one lane. It never waits, and knows no threads: one at a time may call it.
class Lane {
 public:
  // `wake` is called, on any thread, when `answered` may have become true.
  Lane(Descriptor socket, LaneResources& resources, std::function<void()> wake);
  ~Lane();

  wire::LaneSocket& socket() { return socket_; }

  // Goes on as far as the socket allows. A failure ends the lane. If this lane has brought the last
  // of a call, it sets `ready`, which the caller must run.
  absl::Status Advance(wire::Linger linger, std::shared_ptr<LaneCall>& ready);

  // True if it has a reply or a heartbeat to begin, whatever its socket has to read.
  bool has_news(Clock::time_point now) const;
  // True if it owes its client some of a reply.
  bool replying() const { return stage_ == Stage::kReplying || answered(); }
  // True between calls, when only its age can end it.
  bool idle() const { return stage_ == Stage::kHead && !heads_.begun(); }
  // True if it has waited for too long, or is idle and old.
  bool expired(Clock::time_point now) const;

 private:
  enum class Stage : uint8_t {
    kGreeted,
    kHandshake,
    kGreeting,
    kHead,
    kMessage,
    kShare,
    kWaiting,
    kReplying
  };

  bool answered() const { return stage_ == Stage::kWaiting && call_->answer() != nullptr; }
  bool heartbeat_due(Clock::time_point now) const;

  // Each does one stage, and gives false if it must wait for the socket or for its call.
  absl::StatusOr<bool> Step(wire::Linger linger, std::shared_ptr<LaneCall>& ready);
  absl::StatusOr<bool> ReadGreeting();
  absl::StatusOr<bool> Handshake();
  absl::StatusOr<bool> ReadHead();
  absl::StatusOr<bool> ReadShare(wire::Linger linger, std::shared_ptr<LaneCall>& ready);
  absl::StatusOr<bool> Wait();
  absl::StatusOr<bool> BeginReply(const absl::Status& status, std::string_view message,
                                  const wire::Payload& payload);
  absl::StatusOr<bool> SendReply(wire::Linger linger);

  wire::LaneSocket socket_;
  const std::string caller_;
  LaneResources& resources_;
  const std::function<void()> wake_;
  const Clock::time_point opened_ = Clock::now();
  Clock::time_point moved_ = opened_;  // When bytes last crossed it.
  Stage stage_ = Stage::kGreeted;

  wire::HeadReader heads_;
  v1::LaneRequest head_;
  std::string message_;
  std::shared_ptr<LaneCall> call_;  // Null for a frame with no known token.
  wire::Payload payload_;           // The request's, and then the reply's.
  wire::Share share_;
  wire::Share unread_;  // Of a message that is thrown away.
};

}  // namespace embedshard::server
