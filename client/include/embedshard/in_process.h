// A shard in the trainer's own process. Link `embedshard::in_process`.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace embedshard {

// Each is as the server's flag of that name.
struct InProcessOptions {
  std::string device = "auto";
  std::string checkpoint_dir;
  std::string listen = "127.0.0.1:0";  // Must be loopback.
  std::string metrics_listen = "127.0.0.1:0";
  int cpu_threads = 0;
};

// The same server as embedshard-server, as a fleet of one shard. Give its address to
// Fleet::Connect. A Fleet in this process then calls it as a function, with no copy of arrays that
// are on its device, and other processes reach it as they would any shard. Cheap to copy; it stops
// with the last copy.
class InProcessShard {
 public:
  static absl::StatusOr<InProcessShard> Start(const InProcessOptions& options = {});

  const std::string& address() const;
  const std::string& metrics_address() const;

  // Finishes the calls that are under way. With a `checkpoint_dir`, it then saves the tables for
  // the next shard that starts there. A second call repeats the result.
  absl::Status Stop() const;

  class State;
  explicit InProcessShard(std::shared_ptr<State> state) : state_(std::move(state)) {}

 private:
  std::shared_ptr<State> state_;
};

}  // namespace embedshard
