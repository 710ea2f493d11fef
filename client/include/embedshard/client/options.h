#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "kernels/views.h"

namespace embedshard {

// Each may be empty. The files are read again while the client runs.
struct Credentials {
  // Each field from its variable, such as $EMBEDSHARD_TLS_CA_FILE.
  static Credentials FromEnvironment();

  std::string tls_ca_file;    // Turns TLS on: the authorities that sign the shards' certificates.
  std::string tls_cert_file;  // With its key, for shards that ask who the client is.
  std::string tls_key_file;
  std::string tls_server_name;  // What those certificates must name, in place of each host.
  std::string token_file;       // Its first token is sent: over TLS, or to loopback.
};

struct FleetOptions {
  // Every shard's host:port, in any order, with commas between; or one with "{i}" where a shard's
  // index goes. A shard's copies have '|' between them, or "{r}" for their index. Empty means
  // $EMBEDSHARD_ADDRESSES.
  std::string addresses;
  Credentials credentials = Credentials::FromEnvironment();

  // How long connecting waits for shards that are still starting.
  std::chrono::milliseconds connect_timeout = std::chrono::seconds(10);
  // The deadline of each later round trip to the shards.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  // How long a call goes on trying a shard that is down, busy or silent, up to half an hour. It
  // should cover a shard's restart. Updates always wait out a save or a restore.
  std::chrono::milliseconds retry_timeout = std::chrono::minutes(5);
  // How often a connection with a call under way is pinged when quiet. At least a second.
  std::chrono::milliseconds keepalive = std::chrono::seconds(30);

  // Rounds float32 rows and gradients to this type on the wire. Unset: nothing is rounded.
  std::optional<DType> wire_dtype;
  // The most lanes to each shard, and the threads that drive them. Small batches use one.
  int connections = 8;
  // Uses buffers that shards on this host offer.
  bool share_memory = true;
  // Has no effect: the library leaves its program's allocator alone.
  bool tune_allocator = true;
  // Threads that gather and pool rows. 0 means one for each core that the process may use.
  int cpu_threads = 0;

  // If set, a call that waits for shards, Connect included, asks this about every 50 ms, on the
  // calling thread and with no lock held. True ends the call with CANCELLED, and it is not asked
  // again in that round trip. As after a timeout, the shards may still do what they were asked.
  std::function<bool()> interrupted;

  // Sends rows and gradients over plain sockets to the shards' ports, where that works. Otherwise
  // they go by gRPC.
  bool lanes = true;

  // The namespace, which scopes tables, jobs, checkpoints and restores. It has the form of a
  // checkpoint's name. Empty means the default one.
  std::string space;
};

}  // namespace embedshard
