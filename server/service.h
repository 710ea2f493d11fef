#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "prometheus/registry.h"
#include "server/checkpoint/file_system.h"
#include "server/exchange.h"
#include "server/shard.h"
#include "server/writers.h"

namespace embedshard::server {

struct ServiceOptions {
  int request_threads = 8;
  bool share_memory = false;
  std::string checkpoint_dir;  // Empty: there are no checkpoints, and no state outlasts a restart.
  FileSystem* files = &RealFileSystem();
};

// All of a shard's RPCs, from bytes to bytes. It knows no gRPC. Any thread may call it.
class Service {
 public:
  struct Load {
    int64_t lookup_bytes = 0;
    int64_t update_bytes = 0;
    int64_t ticket_bytes = 0;
    int64_t shared_bytes = 0;
    int64_t waiting_parts = 0;
    double paused_seconds = 0;
    std::map<std::pair<std::string, int>, Pace> paces;
  };

  // Loads the state that the shard last saved. The shard and the registry must outlive the result.
  static absl::StatusOr<std::unique_ptr<Service>> Start(const ServiceOptions& options, Shard& shard,
                                                        prometheus::Registry& registry);
  ~Service();

  // Each as in "/embedshard.v1.Shard/Lookup".
  std::vector<std::string> paths() const;
  // `method` is an index into those. Most calls that need the device go to other threads. So that
  // a step need not wait for one to wake, one call at a time runs here if the device is idle.
  void Handle(size_t method, Exchange exchange);

  // Ends all that has waited too long. Call it several times a second.
  void Expire(Clock::time_point now);

  // Finishes the calls that are under way, and turns the rest away as retryable.
  void Drain();
  // After that: saves the shard's state for its next start, if it has a checkpoint directory.
  absl::Status SaveState();

  Shard& shard() const;
  Load load() const;

 private:
  class State;

  explicit Service(std::unique_ptr<State> state);

  const std::unique_ptr<State> state_;
};

}  // namespace embedshard::server
