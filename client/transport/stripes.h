// Moves large payloads in stripes, over several connections and on as many threads. Each thread
// copies its own stripes to and from the device, so those copies overlap the network.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <span>

#include "absl/status/status.h"
#include "base/task_queue.h"
#include "wire/payload.h"

namespace embedshard::client {

class Channels;

struct StripedPayload {
  Channels* shard = nullptr;
  uint64_t transfer = 0;
  wire::Payload payload;
  absl::Status status;  // The result.
};

struct Striping {
  bool upload = false;
  uint64_t writer = 0;
  int connections = 1;
  std::chrono::milliseconds timeout;  // Of each stripe.
  wire::Pools& pools;
  TaskQueue& helpers;
  // Asked on the calling thread. True fails all that is unfinished with CANCELLED.
  std::function<bool()> interrupted;
};

void MoveStripes(const Striping& striping, std::span<StripedPayload> payloads);

}  // namespace embedshard::client
