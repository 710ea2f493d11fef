#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/engine/limits.h"
#include "server/grpc/security.h"
#include "server/rpc/service.h"

namespace embedshard::server {

struct Settings {
  std::string listen;
  std::string metrics_listen;
  std::string health_listen;
  ShardId id;
  std::string device;
  int cpu_threads = 0;
  int parent_pid = 0;
  Limits limits;
  SecurityOptions security;
  ServiceOptions service;
  PeerSettings peers;  // Only the server's own program turns these into `service.replicas`.
};

// One shard, with its ports, its metrics and the threads that keep its time. Clients in the same
// process find it by themselves, and call it directly.
class Server {
 public:
  // `on_failure` is called once, on any thread, if the device fails.
  static absl::StatusOr<std::unique_ptr<Server>> Start(
      const Settings& settings, std::function<void(const absl::Status&)> on_failure);
  ~Server();

  // Each is host:port, with the port that it has taken, or empty if there is none.
  const std::string& address() const;
  const std::string& metrics_address() const;
  const std::string& health_address() const;
  std::string device() const;

  // Finishes the calls that are under way, and saves the shard's state if it has a checkpoint
  // directory. Call it at most once. Without it, nothing is saved.
  absl::Status Stop();

 private:
  struct State;

  explicit Server(std::unique_ptr<State> state);

  const std::unique_ptr<State> state_;
};

}  // namespace embedshard::server
