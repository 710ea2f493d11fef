#pragma once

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
};

// Also sets the log's format. Ends the process after --help, --version or a flag that is unknown.
absl::StatusOr<Settings> ParseFlags(int argc, char** argv);

}  // namespace embedshard::server
