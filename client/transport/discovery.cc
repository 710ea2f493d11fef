#include "client/transport/discovery.h"

#include <google/protobuf/wrappers.pb.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <numeric>
#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "client/transport/addresses.h"
#include "client/transport/fork.h"
#include "client/transport/primaries.h"
#include "client/transport/transport.h"
#include "embedshard/v1/shard.pb.h"
#include "table/namespace.h"
#include "wire/checkpoint_name.h"
#include "wire/copies.h"
#include "wire/limits.h"

const char* embedshard::NameOf(CopyInfo::Role role) {
  constexpr std::array kNames = {"waiting", "filling", "backup", "changing", "primary"};
  return static_cast<size_t>(role) < kNames.size() ? kNames[static_cast<size_t>(role)] : "unknown";
}

namespace embedshard::client {
namespace {

using std::chrono::milliseconds;
using wire::kMostCopies;

constexpr milliseconds kLongestQuestion(2000);  // To a copy, which answers at once unless it hangs.

// `latest` is the newest record that any of the shard's copies knows.
absl::StatusOr<CopyInfo> InfoOf(const absl::StatusOr<v1::ReplicaInfo>& reply,
                                const v1::ReplicaRecord& latest) {
  if (absl::IsUnimplemented(reply.status()))
    return absl::FailedPreconditionError("it was started without --peers");
  ES_RETURN_IF_ERROR(reply.status());
  const uint64_t own = reply->copy().incarnation();
  const bool in_step =
      reply->role() == v1::ReplicaInfo::PRIMARY
          ? latest.primary().incarnation() == own
          : reply->role() == v1::ReplicaInfo::BACKUP &&
                std::ranges::count(latest.backups(), own, &v1::Copy::incarnation) > 0;
  return CopyInfo{reply->copy().replica(), static_cast<CopyInfo::Role>(reply->role()),
                  reply->record().term(),  in_step,
                  reply->lag_entries(),    reply->problem()};
}

absl::StatusOr<ShardInfo> InfoOf(const absl::StatusOr<v1::ShardInfo>& reply) {
  ES_RETURN_IF_ERROR(reply.status());
  std::vector<NamespaceInfo> namespaces;
  for (const v1::NamespaceInfo& own : reply->namespaces()) {
    namespaces.push_back({own.space(), own.tables(), own.table_bytes(), own.host_table_bytes(),
                          own.needs_restore()});
  }
  return ShardInfo{.index = reply->shard_index(),
                   .count = reply->shard_count(),
                   .version = reply->version(),
                   .device = reply->device(),
                   .description = reply->device_description(),
                   .total_bytes = reply->total_bytes(),
                   .free_bytes = reply->free_bytes(),
                   .tables = reply->tables(),
                   .table_bytes = reply->table_bytes(),
                   .max_message_bytes = reply->max_message_bytes(),
                   .max_update_bytes = reply->max_update_bytes(),
                   .max_update_ids = reply->max_update_ids(),
                   .epoch = reply->epoch(),
                   .restored = reply->restored(),
                   .needs_restore = reply->needs_restore(),
                   .paused = reply->paused(),
                   .last_checkpoint_time = reply->last_checkpoint_time(),
                   .sharing_socket = reply->sharing_socket(),
                   .gpu_uuid = reply->gpu_uuid(),
                   .fleet = reply->fleet(),
                   .runs = {reply->runs().begin(), reply->runs().end()},
                   .saving = reply->saving(),
                   .namespaces = std::move(namespaces)};
}

absl::Status CheckOptions(const FleetOptions& options) {
  const auto require = [](bool holds, const char* name, int64_t value, const char* want) {
    return holds ? absl::OkStatus()
                 : absl::InvalidArgumentError(absl::StrFormat("%s is %d%s", name, value, want));
  };
  if (options.space != kEveryNamespace) ES_RETURN_IF_ERROR(CheckNamespace(options.space));
  const milliseconds keepalive = options.keepalive;
  const milliseconds retry = options.retry_timeout;
  ES_RETURN_IF_ERROR(
      require(keepalive >= std::chrono::seconds(1) && keepalive <= std::chrono::days(1),
              "keepalive", keepalive.count(), " ms, want a second to a day"));
  ES_RETURN_IF_ERROR(require(retry.count() >= 0 && retry.count() <= wire::kLoneWriterMs / 2,
                             "retry_timeout", retry.count(), " ms, want 0 to half an hour"));
  ES_RETURN_IF_ERROR(require(options.connections >= 1 && options.connections <= 64, "connections",
                             options.connections, ", want 1 to 64"));
  return require(options.cpu_threads >= 0, "cpu_threads", options.cpu_threads, ", want at least 0");
}

struct FleetSize {
  int shards = 0;
  int copies = 1;
};

// Any copy of shard 0 can say, even if none serves.
absl::StatusOr<FleetSize> AskSize(Transport& first, const FleetOptions& options, bool wait) {
  const auto ask_copies = [&]() -> std::optional<FleetSize> {
    if (first.copies(0) == 1) return std::nullopt;
    const auto any = [](const auto& infos) {
      return std::ranges::any_of(infos, [](const auto& info) { return info.ok(); });
    };
    std::array<int, kMostCopies> endpoints{};
    std::iota(endpoints.begin(), endpoints.end(), 0);
    for (const auto& info : first.primaries().Ask(endpoints, kLongestQuestion, any)) {
      if (info.ok()) return FleetSize{info->shard_count(), info->replica_count()};
    }
    return std::nullopt;
  };
  if (const std::optional<FleetSize> size = ask_copies()) return *size;
  const ShardStatus shard = AskShards(first, options.connect_timeout,
                                      wait ? options.connect_timeout : milliseconds(0))[0];
  ES_RETURN_IF_ERROR(CheckAnswered(shard, options));
  return ask_copies().value_or(FleetSize{shard.info->count});
}

}  // namespace

absl::Status CheckAnswered(const ShardStatus& shard, const FleetOptions& options) {
  absl::Status status = shard.info.status();
  if (!absl::IsDeadlineExceeded(status) && !absl::IsUnavailable(status)) return status;
  return absl::UnavailableError(absl::StrFormat(
      "no shard answered at %s within %d ms; is embedshard-server running there, and with the same "
      "TLS settings? (%s)",
      shard.address, options.connect_timeout.count(), status.message()));
}

std::string AddressesIn(const FleetOptions& options) {
  const char* variable = std::getenv("EMBEDSHARD_ADDRESSES");
  return options.addresses.empty() && variable != nullptr ? variable : options.addresses;
}

absl::StatusOr<std::unique_ptr<Transport>> OpenTransport(const FleetOptions& options, bool wait) {
  ES_RETURN_IF_ERROR(ClaimProcess());
  ES_RETURN_IF_ERROR(CheckOptions(options));
  const std::string list = AddressesIn(options);
  const bool tls = !options.credentials.tls_ca_file.empty();
  if (!IsAddressPattern(list)) {
    ES_ASSIGN_OR_RETURN(const auto addresses, ParseAddresses(list, tls));
    return Transport::Open(addresses, options);
  }

  ES_ASSIGN_OR_RETURN(auto addresses, ExpandAddressPattern(list, 1, kMostCopies, tls));
  ES_ASSIGN_OR_RETURN(const auto first, Transport::Open(addresses, options));
  ES_ASSIGN_OR_RETURN(const FleetSize size, AskSize(*first, options, wait));
  const int shards = absl::StrContains(list, "{i}") ? std::max(size.shards, 1) : 1;
  ES_ASSIGN_OR_RETURN(
      addresses, ExpandAddressPattern(list, shards, std::clamp(size.copies, 1, kMostCopies), tls));
  return Transport::Open(addresses, options);
}

std::vector<ShardStatus> AskShards(Transport& transport, milliseconds timeout,
                                   milliseconds retry_timeout, Infos* infos,
                                   const std::function<bool()>* interrupted) {
  v1::GetShardInfoRequest request;
  request.set_want_all(infos != nullptr);
  auto replies = transport.Ask<v1::ShardInfo>({.path = "/embedshard.v1.Shard/GetShardInfo",
                                               .timeout = timeout,
                                               .retry_timeout = retry_timeout,
                                               .interrupted = interrupted},
                                              Requests(transport.size(), &request));
  std::vector<ShardStatus> shards;
  for (int i = 0; i < transport.size(); ++i) {
    if (replies[i].ok() && replies[i]->space() != transport.space()) {
      replies[i] = absl::FailedPreconditionError(absl::StrCat(
          transport.label(i), " is of release 0.1.0, which has no namespaces; upgrade it"));
    }
    shards.push_back({transport.address(i), InfoOf(replies[i])});
    if (infos != nullptr) infos->push_back(std::move(replies[i]).value_or(v1::ShardInfo()));
  }
  return shards;
}

std::vector<std::vector<CopyStatus>> AskCopies(Transport& transport, milliseconds timeout) {
  std::vector<std::vector<CopyStatus>> all(transport.size());
  std::vector<int> endpoints;
  for (int shard = 0; shard < transport.size(); ++shard) {
    const auto [first, count] = transport.endpoints(shard);
    for (int copy = 0; count > 1 && copy < count; ++copy) endpoints.push_back(first + copy);
  }
  if (endpoints.empty() || !CheckNotForked().ok()) return all;
  const Primaries::Infos infos = transport.primaries().Ask(
      endpoints, std::min(timeout, kLongestQuestion), [](const auto&) { return false; });
  std::span rest(infos);
  for (int shard = 0; shard < transport.size(); ++shard) {
    if (transport.copies(shard) == 1) continue;
    v1::ReplicaRecord latest;
    for (const auto& info : rest.first(transport.copies(shard))) {
      if (info.ok() && info->record().version() > latest.version()) latest = info->record();
    }
    for (const std::string& address : CopiesIn(transport.address(shard))) {
      all[shard].push_back({address, InfoOf(rest.front(), latest)});
      rest = rest.subspan(1);
    }
  }
  return all;
}

absl::Status CheckHealth(const FleetOptions& options) {
  ES_ASSIGN_OR_RETURN(const auto transport, OpenTransport(options, /*wait=*/false));
  // Its reply has one field, which is 1 when serving, so any wrapper of a number can read it.
  const google::protobuf::Int32Value request;
  for (const auto& reply : transport->Ask<google::protobuf::Int32Value>(
           {"/grpc.health.v1.Health/Check", options.connect_timeout},
           Requests(transport->size(), &request))) {
    ES_RETURN_IF_ERROR(reply.status());
    if (reply->value() != 1) return absl::UnavailableError("the shard is not serving");
  }
  return absl::OkStatus();
}

bool AnyIsPaused(std::span<const ShardStatus> shards) {
  return std::ranges::any_of(
      shards, [](const auto& shard) { return shard.info.ok() && shard.info->paused; });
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
        "shards %d and %d do not hold rows from the same restore; check that the addresses are of "
        "one fleet, and restore it again",
        first.index, info->index));
  }
  return absl::OkStatus();
}

absl::Status CheckFleet(std::span<const ShardStatus> shards) {
  if (shards.empty()) return absl::InvalidArgumentError("got no shards");
  for (const ShardStatus& shard : shards) ES_RETURN_IF_ERROR(shard.info.status());

  const ShardStatus* named = nullptr;
  for (const ShardStatus& shard : shards) {
    if (shard.info->fleet == 0) continue;
    if (named == nullptr) named = &shard;
    if (shard.info->fleet == named->info->fleet) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("%s and %s are shards of two different fleets; check the addresses",
                        named->address, shard.address));
  }

  const int count = shards[0].info->count;
  std::map<int, std::string> addresses;  // By shard index.
  for (const auto& [address, info] : shards) {
    if (info->index >= info->count) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s is shard %d, and its fleet has %d shards: it has left, or has yet to join", address,
          info->index, info->count));
    }
    if (info->count != count || info->index < 0) {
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

}  // namespace embedshard::client
