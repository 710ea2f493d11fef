#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/arbiter/link.h"

namespace embedshard::server {

// As the flags give them. docs/replicas.md says what each is.
struct PeerSettings {
  struct Identity {
    std::string tls_ca_file;
    std::string tls_cert_file;
    std::string tls_key_file;
    std::string tls_server_name;
    std::string token_file;
  };

  std::string peers;  // Empty: the shard has no other copy.
  int index = 0;
  int count = 0;  // 0: as many as `peers` has, or 2 in a pattern.
  std::string arbiter;
  std::chrono::milliseconds failover_timeout{};
  Identity to_peers;
  Identity to_arbiter;
};

struct ReplicaOptions {
  int index = 0;
  std::vector<std::shared_ptr<Link>> peers;  // One for each copy. This one's is null.
  // The arbiter is etcd, or else this folder, or else one in the checkpoint directory.
  std::vector<std::shared_ptr<Link>> etcd;
  std::string etcd_prefix;
  std::string folder;
  // How long a copy may be silent before the others go on without it.
  std::chrono::milliseconds failover_timeout{};
  bool peers_have_tokens = false;  // Otherwise anyone may call as a peer.
  // Is called if the copy cannot go on, and its process must end.
  std::function<void(const absl::Status&)> on_failure;
};

}  // namespace embedshard::server
