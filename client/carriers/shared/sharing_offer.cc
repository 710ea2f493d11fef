#include "client/carriers/shared/sharing_offer.h"

#include "embedshard/v1/shard.pb.h"

namespace embedshard::client {

SharingOffer OfferOf(const v1::ShardInfo& info) {
  return {info.sharing_socket(), info.gpu_uuid(),    info.mailbox_socket(), info.local_key(),
          info.takes_packed(),   info.takes_lanes(), info.holds_updates()};
}

}  // namespace embedshard::client
