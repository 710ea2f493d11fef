#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace embedshard {

// Totals over all of a Fleet's calls that carry tensors.
struct Statistics {
  Statistics& operator+=(const Statistics& other) {
    sent_bytes += other.sent_bytes;
    received_bytes += other.received_bytes;
    shared_bytes += other.shared_bytes;
    retries += other.retries;
    route_seconds += other.route_seconds;
    upload_seconds += other.upload_seconds;
    call_seconds += other.call_seconds;
    download_seconds += other.download_seconds;
    combine_seconds += other.combine_seconds;
    shard_queue_seconds += other.shard_queue_seconds;
    shard_check_seconds += other.shard_check_seconds;
    shard_kernel_seconds += other.shard_kernel_seconds;
    return *this;
  }

  // Of payloads: over the network, and through shared buffers in either direction.
  int64_t sent_bytes = 0;
  int64_t received_bytes = 0;
  int64_t shared_bytes = 0;
  int64_t retries = 0;

  // A call's phases, in order.
  double route_seconds = 0;  // Checking, dividing and packing.
  double upload_seconds = 0;
  double call_seconds = 0;
  double download_seconds = 0;
  double combine_seconds = 0;

  // Within `call_seconds`, on the slowest shard.
  double shard_queue_seconds = 0;
  double shard_check_seconds = 0;
  double shard_kernel_seconds = 0;
};

// How long a Fleet's calls that carry tensors have waited for one shard, retries included.
struct ShardTimes {
  std::string address;
  int64_t calls = 0;
  double wait_seconds = 0;  // An update's includes the wait for other ranks.
  // The calls that this shard answered over a second later than the quickest shard did: by how
  // much, summed. A lookup that goes to one shard alone counts in full.
  double stall_seconds = 0;
};

// Training as one trainer sees it. A shard cannot time the moments in which it is not running.
struct TrainerTimes {
  int64_t steps = 0;               // Not counting the first, which has no start.
  double step_seconds = 0;         // From each step's update to the next's, summed.
  std::vector<ShardTimes> shards;  // By index.
};

}  // namespace embedshard
