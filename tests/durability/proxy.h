#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <string>
#include <thread>

#include "base/descriptor.h"

namespace embedshard {

// Passes TCP connections from a free loopback port to another loopback port, and mistreats them on
// request. Any thread may call it.
class Proxy {
 public:
  enum class Mode : uint8_t {
    kPass,
    kDelayRequests,
    kDelayReplies,
    // A connection that has lost bytes is reset when the mode changes.
    kDropRequests,
    kDropReplies,
    kReset,  // Each connection, half way through the next bytes that it carries.
  };

  // `target` is 127.0.0.1:port.
  explicit Proxy(const std::string& target);

  const std::string& address() const { return address_; }
  void set_mode(Mode mode) { mode_ = mode; }
  // Counts the times that a mode has met bytes to mistreat.
  int64_t hits() const { return hits_; }

 private:
  struct Link {
    Descriptor client;
    Descriptor server;
    std::string requests;  // Read and not yet written.
    std::string replies;
    bool lossy = false;
  };

  void Run(const std::stop_token& stop);
  void Accept();
  // Returns false if the link is to be reset.
  bool Move(Link& link, bool requests, Mode mode);

  const int target_port_;
  const Descriptor listener_;
  std::string address_;
  std::atomic<Mode> mode_ = Mode::kPass;
  std::atomic<int64_t> hits_ = 0;
  std::list<Link> links_;
  std::jthread thread_;  // Last, so that it stops first.
};

}  // namespace embedshard
