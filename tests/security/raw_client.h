// Calls that the client library would not make, and waiting for what a server does by itself.
#pragma once

#include <google/protobuf/wrappers.pb.h>

#include <chrono>
#include <memory>
#include <string>
#include <thread>

#include "client/transport/transport.h"
#include "tests/harness/status_matchers.h"

namespace embedshard {

inline constexpr std::chrono::minutes kPatience(1);

// One connection, which sends messages as they are.
class RawClient {
 public:
  explicit RawClient(const std::string& address, const Credentials& credentials = {})
      : transport_(
            harness::ValueOf(client::Transport::Open({address}, {.credentials = credentials}))) {}

  // Returns the reply's first field, if that is a number.
  absl::StatusOr<int> Call(const std::string& path, const google::protobuf::MessageLite& request,
                           std::chrono::milliseconds retry_timeout = {}) const {
    const google::protobuf::MessageLite* const one = &request;
    const auto replies =
        transport_->Ask<google::protobuf::Int32Value>({path, kPatience, retry_timeout}, {&one, 1});
    if (!replies[0].ok()) return replies[0].status();
    return replies[0]->value();
  }

 private:
  std::unique_ptr<client::Transport> transport_;
};

// False only if `holds` has stayed false for a minute.
template <typename Condition>
bool Eventually(Condition holds) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return true;
}

}  // namespace embedshard
