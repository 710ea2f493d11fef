// The server's gRPC.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "prometheus/registry.h"
#include "server/grpc/security.h"
#include "server/rpc/service.h"

namespace embedshard::server {

// Carries a service's calls, with health checking and reflection.
class GrpcServer {
 public:
  // Takes the port, so that a mistake shows before the shard has loaded its state. Connections wait
  // until Start. The registry must outlive the result.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Listen(const std::string& address,
                                                            const SecurityOptions& security,
                                                            const Limits& limits,
                                                            prometheus::Registry& registry);
  ~GrpcServer();

  // Also answers health checks, and nothing else, in plain text on another port.
  absl::StatusOr<int> ListenForProbes(const std::string& address);

  // Connections that begin with `other_byte` go to `take_other`. That and the service must last
  // until StopAccepting and Stop.
  absl::Status Start(Service& service, char other_byte, std::function<void(Descriptor)> take_other);
  void StopAccepting();
  // Health checks of "" give `alive`, and those of the Shard service `ready`.
  void SetHealth(bool alive, bool ready);
  // Waits a little for replies to be sent, and closes all but the probes' port. Drain first.
  void Stop();

  int port() const;
  // What a call with this header may do.
  Access AccessOf(std::string_view authorization) const;

 private:
  struct State;

  explicit GrpcServer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace embedshard::server
