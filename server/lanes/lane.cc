#include "server/lanes/lane.h"

#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/host_port.h"
#include "base/log/log.h"
#include "base/status_macros.h"

namespace embedshard::server {
namespace {

constexpr std::chrono::seconds kLongestOpening(20);

std::string PeerOf(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof(address);
  auto* const name = reinterpret_cast<sockaddr*>(&address);
  std::array<char, NI_MAXHOST> host{};
  if (getpeername(socket, name, &size) != 0 ||
      getnameinfo(name, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    return "an unknown address";
  }
  // The port is at the same place in both families.
  return HostPort{host.data(), ntohs(reinterpret_cast<sockaddr_in*>(name)->sin_port)}.ToString();
}

}  // namespace

Lane::Lane(Descriptor socket, LaneResources& resources, std::function<void()> wake)
    : socket_(std::move(socket)),
      caller_(PeerOf(socket_.descriptor())),
      resources_(resources),
      wake_(std::move(wake)) {
  socket_.KeepAlive();
}

Lane::~Lane() {
  if (call_ != nullptr && head_.place() == 0) call_->Cancel();
}

bool Lane::heartbeat_due(Clock::time_point now) const {
  const auto quiet = std::chrono::floor<std::chrono::milliseconds>(now - moved_).count();
  return stage_ == Stage::kWaiting && head_.heartbeat_ms() > 0 &&
         quiet >= std::max<int64_t>(head_.heartbeat_ms(), 1000);
}

bool Lane::has_news(Clock::time_point now) const { return answered() || heartbeat_due(now); }

bool Lane::expired(Clock::time_point now) const {
  const Clock::time_point limit = now - resources_.shard.limits().transfer_timeout;
  if (stage_ < Stage::kHead) return now - opened_ > kLongestOpening;
  if (stage_ == Stage::kWaiting) return call_->StalledSince(limit);
  if (idle()) return now - opened_ > 2 * wire::kLaneLife;
  return moved_ < limit;
}

absl::Status Lane::Advance(wire::Linger linger, std::shared_ptr<LaneCall>& ready) {
  const int64_t before = socket_.progress();
  absl::StatusOr<bool> more = true;
  while (more.ok() && *more) more = Step(linger, ready);
  if (socket_.progress() != before) moved_ = Clock::now();
  return resources_.shard.Watch(more.status());
}

absl::StatusOr<bool> Lane::Step(wire::Linger linger, std::shared_ptr<LaneCall>& ready) {
  const auto then = [&](Stage next, const absl::StatusOr<bool>& done) {
    if (done.ok() && *done) stage_ = next;
    return done;
  };
  switch (stage_) {
    case Stage::kGreeted:
      return then(Stage::kHandshake, ReadGreeting());
    case Stage::kHandshake:
      return then(Stage::kGreeting, Handshake());
    case Stage::kGreeting:
      return then(Stage::kHead, socket_.Flush());
    case Stage::kHead:
      // One call at a time: the caller has yet to run the last.
      return ready != nullptr ? false : then(Stage::kMessage, ReadHead());
    case Stage::kMessage:
      return then(Stage::kShare,
                  call_ != nullptr
                      ? socket_.ReadUpTo(head_.message_size(), message_)
                      : wire::ReceiveShare(socket_, unread_, {}, resources_.shard.pools(), linger));
    case Stage::kShare:
      return ReadShare(linger, ready);
    case Stage::kWaiting:
      return ready != nullptr ? false : Wait();
    case Stage::kReplying:
      return then(Stage::kHead, SendReply(linger));
  }
  return false;
}

absl::StatusOr<bool> Lane::ReadGreeting() {
  ES_ASSIGN_OR_RETURN(const bool whole, socket_.ReadUpTo(wire::kLaneGreeting.size(), message_));
  if (!wire::kLaneGreeting.starts_with(message_)) return wire::BadFrame();
  if (!whole) return false;
  message_.clear();
  if (resources_.tls == nullptr) return true;
  ES_ASSIGN_OR_RETURN(wire::TlsSession session, resources_.tls->Accept());
  ES_RETURN_IF_ERROR(socket_.BeginTls(std::move(session)));
  return true;
}

absl::StatusOr<bool> Lane::Handshake() {
  absl::StatusOr<bool> done = resources_.tls != nullptr ? socket_.Handshake() : true;
  if (!done.ok())
    Log(Level::kWarning, "a handshake with " + caller_ + " has failed", done.status());
  if (done.value_or(false)) ES_RETURN_IF_ERROR(socket_.Queue(wire::kLaneGreeting));
  return done;
}

absl::StatusOr<bool> Lane::ReadHead() {
  ES_ASSIGN_OR_RETURN(const bool whole, heads_.Read(socket_, head_));
  if (!whole) return false;
  share_ = wire::ShareOf(head_.payload_size(), head_.place(), head_.lanes());
  unread_ = {0, head_.message_size()};
  const Access access = resources_.door.AccessOf(head_.authorization());
  if (access == Access::kNone) return true;          // It gets no memory.
  if (access != Access::kAll) head_.clear_writer();  // Nor may it take the room of updates.
  call_ = resources_.calls.Join(head_, wake_);
  if (call_ == nullptr) return wire::BadFrame();
  payload_ = call_->Room(resources_.transfers);
  return true;
}

absl::StatusOr<bool> Lane::ReadShare(wire::Linger linger, std::shared_ptr<LaneCall>& ready) {
  ES_ASSIGN_OR_RETURN(const bool whole, wire::ReceiveShare(socket_, share_, payload_,
                                                           resources_.shard.pools(), linger));
  if (call_ != nullptr) call_->NoteProgress();
  if (!whole) return false;
  payload_ = {};
  if (call_ == nullptr) {
    const absl::Status refusal = resources_.door.Refuse(head_.path(), caller_);
    return BeginReply(refusal, std::string(refusal.message()), {});
  }
  if (call_->Arrive(head_, std::exchange(message_, {}), caller_)) ready = call_;
  if (head_.place() > 0 && call_->led() &&
      wire::ShareOf(head_.reply_size(), head_.place(), head_.lanes()).empty()) {
    return BeginReply(absl::OkStatus(), "", {});
  }
  stage_ = Stage::kWaiting;
  return true;
}

absl::StatusOr<bool> Lane::Wait() {
  if (const LaneCall::Answer* const answer = call_->answer()) {
    const bool told = head_.place() == 0 || !answer->status.ok();
    return BeginReply(answer->status, told ? answer->message : std::string_view(),
                      answer->payload.payload);
  }
  ES_ASSIGN_OR_RETURN(bool flushed, socket_.Flush());
  if (flushed && heartbeat_due(Clock::now())) {
    v1::LaneReply beat;
    beat.set_heartbeat(true);
    ES_RETURN_IF_ERROR(wire::QueueHead(beat, "", socket_));
    ES_ASSIGN_OR_RETURN(flushed, socket_.Flush());
  }
  // This is how it learns that the client has gone.
  std::array<char, 1> stray{};
  ES_ASSIGN_OR_RETURN(const size_t got, socket_.Read(stray));
  if (got > 0 || !flushed) return wire::BadFrame();
  return false;
}

absl::StatusOr<bool> Lane::BeginReply(const absl::Status& status, std::string_view message,
                                      const wire::Payload& payload) {
  v1::LaneReply head;
  head.set_code(status.raw_code());
  head.set_message_size(std::ssize(message));
  head.set_payload_size(payload.size);
  ES_RETURN_IF_ERROR(wire::QueueHead(head, message, socket_));
  payload_ = payload;
  share_ = wire::ShareOf(payload.size, head_.place(), head_.lanes());
  moved_ = Clock::now();
  stage_ = Stage::kReplying;
  return true;
}

absl::StatusOr<bool> Lane::SendReply(wire::Linger linger) {
  ES_ASSIGN_OR_RETURN(const bool whole,
                      wire::SendShare(payload_, resources_.shard.pools(), share_, socket_, linger));
  if (!whole) return false;
  payload_ = {};
  call_ = nullptr;
  socket_.Rest();
  return true;
}

}  // namespace embedshard::server
