#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "base/stopwatch.h"
#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/registry.h"

namespace embedshard::server {

// Accepts TCP connections up to a limit, which gRPC 1.51 has no way to do, and closes the rest. It
// holds each until its first byte has come, which says what it is for.
class Acceptor {
 public:
  // `address` is host:port. The registry must outlive the result.
  static absl::StatusOr<std::unique_ptr<Acceptor>> Listen(const std::string& address, int64_t limit,
                                                          prometheus::Registry& registry);
  ~Acceptor();

  int port() const { return port_; }

  // Is called on the acceptor's own thread. The first byte is still to be read.
  using Take = std::function<void(int listener, Descriptor connection, char first_byte)>;
  void Start(Take take);

 private:
  struct Silent {
    int listener;
    Descriptor connection;
    Clock::time_point accepted = Clock::now();
  };

  Acceptor(int64_t limit, prometheus::Registry& registry);

  void Serve(const Take& take);
  void Accept(int listener);
  void ForgetClosed();

  const int64_t limit_;
  prometheus::Gauge& open_gauge_;
  prometheus::Counter& refused_;
  std::vector<Descriptor> listeners_;
  int port_ = 0;
  const Descriptor stop_;
  // Nothing says when a connection is closed, but its descriptor then no longer has this inode.
  std::map<int, ino_t> open_;
  std::vector<Silent> silent_;
  Clock::time_point next_warning_;
  std::jthread thread_;
};

}  // namespace embedshard::server
