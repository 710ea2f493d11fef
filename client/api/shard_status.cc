#include "embedshard/client/shard_status.h"

#include "base/status_macros.h"
#include "client/transport/discovery.h"
#include "client/transport/transport.h"

namespace embedshard {

absl::StatusOr<std::vector<ShardStatus>> ProbeShards(const FleetOptions& options) {
  ES_ASSIGN_OR_RETURN(const auto transport, client::OpenTransport(options, /*wait=*/false));
  return client::AskShards(*transport, options.connect_timeout, {});
}

absl::StatusOr<std::vector<std::vector<CopyStatus>>> ProbeCopies(const FleetOptions& options) {
  ES_ASSIGN_OR_RETURN(const auto transport, client::OpenTransport(options, /*wait=*/false));
  return client::AskCopies(*transport, options.connect_timeout);
}

}  // namespace embedshard
