#pragma once

#include <cstdint>
#include <string>

namespace embedshard::v1 {
class ShardInfo;
}  // namespace embedshard::v1

namespace embedshard::client {

// How a shard offers to be reached without gRPC. shard.proto's ShardInfo says more.
struct SharingOffer {
  std::string socket;
  std::string gpu_uuid;
  std::string mailbox_socket;
  uint64_t local_key = 0;
  bool takes_packed = false;
  bool takes_lanes = false;
  bool holds_updates = false;
};

SharingOffer OfferOf(const v1::ShardInfo& info);

}  // namespace embedshard::client
