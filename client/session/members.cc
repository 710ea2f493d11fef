#include "client/session/members.h"

#include <algorithm>
#include <map>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "client/carriers/interruption.h"
#include "client/carriers/shared/sharing_offer.h"
#include "client/transport/addresses.h"

namespace embedshard::client {
namespace {

constexpr std::chrono::milliseconds kRecheck(1);

using Known = std::map<int, std::string>;  // Addresses, by shard.

// Those that the client has used, or that its pattern gives, may be the only ones that it reaches.
absl::StatusOr<std::vector<std::string>> AddressesOf(const v1::Membership& membership,
                                                     const Known& known,
                                                     const FleetOptions& options) {
  const bool tls = !options.credentials.tls_ca_file.empty();
  const std::string pattern = AddressesIn(options);
  std::vector<std::string> addresses;
  for (const v1::Membership::Member& member : membership.members()) {
    const int shard = static_cast<int>(addresses.size());
    std::string& address = addresses.emplace_back(member.address());
    if (known.contains(shard)) {
      address = known.at(shard);
    } else if (pattern.find("{i}") != std::string::npos) {
      const auto copies = static_cast<int>(CopiesIn(address).size());
      ES_ASSIGN_OR_RETURN(const auto all, ExpandAddressPattern(pattern, shard + 1, copies, tls));
      address = all.back();
    }
  }
  return ParseAddresses(absl::StrJoin(addresses, ","), tls);
}

// False while a resize has been committed on some of them, and may not have been on all.
bool AreSettled(const Infos& infos) {
  return std::ranges::all_of(infos, [&](const v1::ShardInfo& info) {
    return !info.frozen() && info.membership().version() == infos[0].membership().version();
  });
}

absl::StatusOr<Members> PutInOrder(Members asked) {
  ES_RETURN_IF_ERROR(CheckFleet(asked.shards));
  Members members{std::move(asked.transport), asked.shards, asked.infos};
  std::vector<int> indices;
  for (int i = 0; i < members.transport->size(); ++i) {
    members.transport->Share(i, OfferOf(asked.infos[i]));
    const int index = indices.emplace_back(asked.shards[i].info->index);
    members.shards[index] = asked.shards[i];
    members.infos[index] = asked.infos[i];
  }
  members.transport->Reorder(indices);
  members.transport->set_version(members.infos[0].membership().version());
  return members;
}

// `first` is what shard 0 has said, and `known` has the shards as of `version`.
absl::StatusOr<Members> Reach(v1::ShardInfo first, Known known, int64_t version,
                              const FleetOptions& options, std::chrono::milliseconds patience,
                              const std::function<bool()>* interrupted) {
  const Clock::time_point deadline =
      Clock::now() + std::max<std::chrono::milliseconds>(patience, std::chrono::seconds(10));
  for (Members members;; std::this_thread::sleep_for(kRecheck)) {
    const v1::Membership& membership = first.membership();
    if (members.transport == nullptr || members.transport->version() != membership.version()) {
      std::erase_if(known, [&](const auto& entry) {
        return entry.first >= membership.members_size() ||
               membership.members(entry.first).since() > version;
      });
      ES_ASSIGN_OR_RETURN(const auto addresses, AddressesOf(membership, known, options));
      ES_ASSIGN_OR_RETURN(members.transport, Transport::Open(addresses, options));
      members.transport->set_version(membership.version());
    }
    members.infos.clear();
    members.shards =
        AskShards(*members.transport, options.timeout, patience, &members.infos, interrupted);
    if (members.infos[0].membership().version() > membership.version()) {
      first = members.infos[0];
      continue;
    }
    for (const auto& [address, info] : members.shards) {
      if (!absl::IsAborted(info.status())) ES_RETURN_IF_ERROR(info.status());
    }
    if (!members.transport->outdated() && AreSettled(members.infos))
      return PutInOrder(std::move(members));
    // One that has lost its rows may not know of the resize either.
    if (!members.transport->outdated() &&
        std::ranges::none_of(members.infos, &v1::ShardInfo::frozen)) {
      if (CheckFleet(members.shards).ok()) return PutInOrder(std::move(members));
      ES_RETURN_IF_ERROR(CheckHoldsAllUpdates(members.shards));
    }
    if (Clock::now() >= deadline) {
      return absl::DeadlineExceededError("the shards have not all taken up the fleet's new layout");
    }
    const std::function<bool()>& ask = interrupted != nullptr ? *interrupted : options.interrupted;
    if (ask && ask()) return Interrupted();
  }
}

}  // namespace

absl::StatusOr<Members> FindMembers(const FleetOptions& options) {
  Members asked;
  ES_ASSIGN_OR_RETURN(asked.transport, OpenTransport(options, /*wait=*/true));
  asked.shards =
      AskShards(*asked.transport, options.connect_timeout, options.connect_timeout, &asked.infos);
  const auto first = std::ranges::find_if(asked.infos, [](const v1::ShardInfo& info) {
    return info.shard_index() == 0 && info.membership().version() > 1;
  });
  const bool whole = CheckFleet(asked.shards).ok() && AreSettled(asked.infos);
  if (first == asked.infos.end() || whole) {
    for (const ShardStatus& shard : asked.shards) ES_RETURN_IF_ERROR(CheckAnswered(shard, options));
    return PutInOrder(std::move(asked));
  }
  Known known;
  for (const auto& [address, info] : asked.shards) {
    if (absl::IsCancelled(info.status())) return info.status();
    if (!info.ok() || info->fleet == 0) continue;
    if (info->fleet != first->fleet())
      return CheckFleet({{asked.shards[first - asked.infos.begin()], {address, info}}});
    if (info->index < info->count) known[info->index] = address;
  }
  return Reach(*first, std::move(known), first->membership().version(), options,
               options.connect_timeout, nullptr);
}

absl::StatusOr<Members> FollowMembers(Transport& old, const FleetOptions& options,
                                      const std::function<bool()>* interrupted) {
  v1::GetShardInfoRequest request;
  request.set_want_all(true);
  Requests requests(old.size());
  requests[0] = &request;
  const CallOptions call{.path = "/embedshard.v1.Shard/GetShardInfo",
                         .timeout = options.timeout,
                         .retry_timeout = options.retry_timeout,
                         .interrupted = interrupted};
  v1::ShardInfo first;
  for (first.set_frozen(true); first.frozen();) {
    ES_ASSIGN_OR_RETURN(first, std::move(old.Ask<v1::ShardInfo>(call, requests)[0]));
    if (first.membership().version() > old.version()) {
      Known known;
      for (int shard = 0; shard < old.size(); ++shard) known[shard] = old.address(shard);
      return Reach(first, std::move(known), old.version(), options, options.retry_timeout,
                   interrupted);
    }
    std::this_thread::sleep_for(kRecheck);
  }
  return absl::DataLossError(absl::StrCat(
      "the fleet has been resized, but ", old.label(0),
      " does not know that; has it been restarted? Connect again, and restore a checkpoint"));
}

}  // namespace embedshard::client
