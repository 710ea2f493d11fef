#include "client/shard_status.h"

#include "client/discovery.h"
#include "client/transport.h"
#include "kernels/status_macros.h"

namespace embedshard {

absl::StatusOr<std::vector<ShardStatus>> ProbeShards(const FleetOptions& options) {
  ES_ASSIGN_OR_RETURN(const auto transport, client::OpenTransport(options, /*wait=*/false));
  return client::AskShards(*transport, options.connect_timeout, {});
}

}  // namespace embedshard
