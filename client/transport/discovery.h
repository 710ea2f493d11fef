// Finds a fleet's shards, and judges whether they make a whole one.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/client/shard_status.h"

namespace embedshard::v1 {
class ShardInfo;
}  // namespace embedshard::v1

namespace embedshard::client {

class Transport;

using Infos = std::vector<v1::ShardInfo>;

// Checks the options, and finds the addresses that they give or, failing that, the environment.
// With `wait`, a shard that has to be asked for the fleet's size may still be starting.
absl::StatusOr<std::unique_ptr<Transport>> OpenTransport(const FleetOptions& options, bool wait);

// What the options give as addresses or, failing that, the environment.
std::string AddressesIn(const FleetOptions& options);

// Asks every shard to describe itself. `infos` gets all that each has said, or an empty message.
// `interrupted` is as in CallOptions.
std::vector<ShardStatus> AskShards(Transport& transport, std::chrono::milliseconds timeout,
                                   std::chrono::milliseconds retry_timeout, Infos* infos = nullptr,
                                   const std::function<bool()>* interrupted = nullptr);

// Each shard's copies, or none if it has only one address. It waits two seconds at most.
std::vector<std::vector<CopyStatus>> AskCopies(Transport& transport,
                                               std::chrono::milliseconds timeout);

// For a shard that has been asked while connecting: its failure, with what to look at.
absl::Status CheckAnswered(const ShardStatus& shard, const FleetOptions& options);

// OK if all have answered and together are each shard of one fleet exactly once.
absl::Status CheckFleet(std::span<const ShardStatus> shards);

// For shards that have passed that: DATA_LOSS if one needs a restore, or if a restore or a restart
// has reached some and not others.
absl::Status CheckHoldsAllUpdates(std::span<const ShardStatus> shards);

bool AnyIsPaused(std::span<const ShardStatus> shards);

// OK if gRPC's standard health check says that the process at the one address is alive.
absl::Status CheckHealth(const FleetOptions& options);

}  // namespace embedshard::client
