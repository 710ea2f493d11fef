#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "client/channels.h"
#include "client/shared_link.h"
#include "client/transport.h"

namespace embedshard::client {

// What a Transport keeps of one shard.
struct Transport::Peer {
  Channels channels;
  std::string label;
  std::shared_ptr<SharedLink> first_link;  // As of connecting.

  std::mutex mutex;
  std::shared_ptr<SharedLink> link ABSL_GUARDED_BY(mutex);
  Clock::time_point ask_again ABSL_GUARDED_BY(mutex);
};

}  // namespace embedshard::client
