#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "prometheus/registry.h"
#include "server/engine/shard.h"
#include "server/metrics/shard_metrics.h"
#include "server/replication/options.h"
#include "server/request/exchange.h"
#include "server/state/shard_state.h"
#include "server/store/file_system.h"

namespace embedshard::server {

struct ServiceOptions {
  int request_threads = 8;
  bool share_memory = false;
  std::string checkpoint_dir;  // Empty: there are no checkpoints, and no state outlasts a restart.
  FileSystem* files = &RealFileSystem();
  ShardState::Observer on_change;
  std::string mailbox_socket;  // These two are only passed on, in ShardInfo.
  uint64_t local_key = 0;
  std::optional<ReplicaOptions> replicas;
  Dial dial;  // Without it, the shard cannot be resized.
  bool follows_resizes = true;
};

// All of a shard's RPCs, from bytes to bytes. It knows no gRPC. Any thread may call it.
class Service {
 public:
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

  // False for a copy that neither serves nor is a backup.
  bool in_step() const;

  // Leaves the shard to its other copies, if it has any. Finishes the calls that are under way, and
  // turns the rest away as retryable.
  void Drain();
  // After that: saves the shard's state for its next start, if it has a checkpoint directory.
  absl::Status SaveState();

  Shard& shard() const;
  Transfers& transfers() const;
  ServiceLoad load() const;
  ShardMetrics metrics() const;  // The service must outlive it.

 private:
  class State;

  explicit Service(std::unique_ptr<State> state);

  const std::unique_ptr<State> state_;
};

}  // namespace embedshard::server
