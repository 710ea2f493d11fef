#include "client/shard_status.h"

#include <google/protobuf/wrappers.pb.h>

#include <map>

#include "absl/strings/str_format.h"
#include "client/session.h"
#include "kernels/status_macros.h"

namespace embedshard {

absl::StatusOr<std::vector<ShardStatus>> ProbeShards(const FleetOptions& options) {
  ES_ASSIGN_OR_RETURN(const auto transport, client::OpenTransport(options, /*wait=*/false));
  return client::AskShards(*transport, options.connect_timeout, {});
}

absl::Status CheckHealth(const FleetOptions& options) {
  ES_ASSIGN_OR_RETURN(const auto transport, client::OpenTransport(options, /*wait=*/false));
  // Its reply has one field, which is 1 when serving, so any wrapper of a number can read it.
  const google::protobuf::Int32Value request;
  for (const auto& reply : transport->Ask<google::protobuf::Int32Value>(
           {"/grpc.health.v1.Health/Check", options.connect_timeout},
           client::Requests(transport->size(), &request))) {
    ES_RETURN_IF_ERROR(reply.status());
    if (reply->value() != 1) return absl::UnavailableError("the shard is not serving");
  }
  return absl::OkStatus();
}

absl::Status CheckHoldsAllUpdates(std::span<const ShardStatus> shards) {
  for (const auto& [address, info] : shards) {
    if (info->needs_restore.empty()) continue;
    return absl::DataLossError(
        absl::StrFormat("shard %d (%s): %s", info->index, address, info->needs_restore));
  }
  const ShardInfo& first = *shards[0].info;
  for (const auto& [address, info] : shards) {
    if (info->restored == first.restored && (!info->restored || info->epoch == first.epoch))
      continue;
    return absl::DataLossError(absl::StrFormat(
        "shards %d and %d do not hold rows from the same restore; restore the fleet again",
        first.index, info->index));
  }
  return absl::OkStatus();
}

absl::Status CheckFleet(std::span<const ShardStatus> shards) {
  if (shards.empty()) return absl::InvalidArgumentError("got no shards");
  for (const ShardStatus& shard : shards) ES_RETURN_IF_ERROR(shard.info.status());

  const int count = shards[0].info->count;
  std::map<int, std::string> addresses;  // By shard index.
  for (const auto& [address, info] : shards) {
    if (info->count != count || info->index < 0 || info->index >= count) {
      return absl::InvalidArgumentError(
          absl::StrFormat("%s is shard %d of %d, but %s is in a fleet of %d", address, info->index,
                          info->count, shards[0].address, count));
    }
    if (const auto [first, fresh] = addresses.emplace(info->index, address); !fresh) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the addresses name shard %d twice: %s and %s", info->index, first->second, address));
    }
  }
  for (int index = 0; index < count; ++index) {
    if (!addresses.contains(index)) {
      return absl::InvalidArgumentError(
          absl::StrFormat("got %d addresses for a fleet of %d shards: shard %d is missing",
                          shards.size(), count, index));
    }
  }
  return absl::OkStatus();
}

}  // namespace embedshard
