#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <memory>
#include <string>

#include "base/host_port.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "embedshard/client/options.h"
#include "tests/security/raw_client.h"
#include "wire/lanes/frames.h"

namespace embedshard {

// A frame whose parts need not agree.
struct RawFrame {
  // For a call on one lane.
  RawFrame(const std::string& method, const google::protobuf::MessageLite& request,
           std::string its_share = "", int64_t reply_size = 0)
      : message(request.SerializeAsString()), share(std::move(its_share)) {
    head.set_call(NewRandomName());
    head.set_lanes(1);
    head.set_path("/embedshard.v1." + method);
    head.set_message_size(std::ssize(message));
    head.set_payload_size(std::ssize(share));
    head.set_reply_size(reply_size);
  }

  RawFrame Bearing(const std::string& token) const {
    RawFrame frame = *this;
    frame.head.set_authorization("Bearer " + token);
    return frame;
  }

  std::string bytes() const {
    const auto size = static_cast<uint32_t>(head.ByteSizeLong());
    return std::string(reinterpret_cast<const char*>(&size), 4) + head.SerializeAsString() +
           message + share;
  }

  v1::LaneRequest head;
  std::string message;
  std::string share;
};

// One lane to a loopback port, which sends any bytes. UNAVAILABLE means that it has been closed.
class RawLane {
 public:
  static absl::StatusOr<RawLane> Open(const std::string& address, const Credentials& given = {}) {
    const auto port = static_cast<uint16_t>(harness::ValueOf(ParseHostPort(address)).port);
    const sockaddr_in name{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    Descriptor connection(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    std::ignore = connect(connection.get(), reinterpret_cast<const sockaddr*>(&name), sizeof(name));
    RawLane lane;
    lane.socket_ = std::make_unique<wire::LaneSocket>(std::move(connection));
    ES_RETURN_IF_ERROR(lane.Send(wire::kLaneGreeting));
    if (!given.tls_ca_file.empty()) {
      const auto source = harness::ValueOf(
          wire::TlsSource::Open({given.tls_ca_file, given.tls_cert_file, given.tls_key_file}));
      const std::string host = given.tls_server_name.empty() ? "127.0.0.1" : given.tls_server_name;
      ES_RETURN_IF_ERROR(lane.socket_->BeginTls(harness::ValueOf(source->Connect(host))));
      ES_RETURN_IF_ERROR(lane.Until([&] { return lane.socket_->Handshake(); }));
    }
    ES_ASSIGN_OR_RETURN(const std::string greeting, lane.Read(std::ssize(wire::kLaneGreeting)));
    if (greeting != wire::kLaneGreeting) return wire::BadFrame();
    return lane;
  }

  absl::Status Send(std::string_view bytes) {
    ES_RETURN_IF_ERROR(socket_->Queue(bytes));
    return Until([&] { return socket_->Flush(); });
  }

  // The reply's payload, for a call on one lane.
  absl::StatusOr<std::string> Receive() {
    wire::HeadReader reader;
    v1::LaneReply head;
    ES_RETURN_IF_ERROR(Until([&] { return reader.Read(*socket_, head); }));
    ES_ASSIGN_OR_RETURN(const std::string message, Read(head.message_size()));
    ES_RETURN_IF_ERROR(absl::Status(static_cast<absl::StatusCode>(head.code()), message));
    return Read(head.payload_size());
  }

  absl::StatusOr<std::string> Call(const RawFrame& frame) {
    ES_RETURN_IF_ERROR(Send(frame.bytes()));
    return Receive();
  }

 private:
  template <typename Step>
  absl::Status Until(Step step) {
    do {
      ES_ASSIGN_OR_RETURN(const bool done, step());
      if (done) return absl::OkStatus();
    } while (socket_->Await(kPatience));
    return absl::DeadlineExceededError("the lane is silent");
  }

  absl::StatusOr<std::string> Read(int64_t size) {
    std::string text;
    ES_RETURN_IF_ERROR(Until([&] { return socket_->ReadUpTo(size, text); }));
    return text;
  }

  std::unique_ptr<wire::LaneSocket> socket_;
};

}  // namespace embedshard
