#include "client/transport/transport.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/carriers/direct_carrier.h"
#include "client/carriers/grpc_carrier.h"
#include "client/carriers/lanes/lane_carrier.h"
#include "client/carriers/shared/shared_memory_carrier.h"
#include "client/transport/addresses.h"
#include "client/transport/primaries.h"
#include "embedshard/v1/shard.pb.h"

namespace embedshard::client {
namespace {

constexpr std::chrono::seconds kQuickQuestion(2);
// A shard 0 that hangs delays other shards' calls by this much.
constexpr std::chrono::milliseconds kLongestLook(400);

absl::StatusOr<v1::ShardInfo> AskOne(Transport& transport, int shard,
                                     std::chrono::milliseconds timeout = kQuickQuestion) {
  const v1::GetShardInfoRequest request;
  std::vector<const google::protobuf::MessageLite*> requests(transport.size());
  requests[shard] = &request;
  const std::function<bool()> never;
  const CallOptions options{
      .path = "/embedshard.v1.Shard/GetShardInfo", .timeout = timeout, .interrupted = &never};
  return std::move(transport.Ask<v1::ShardInfo>(options, requests)[shard]);
}

}  // namespace

Transport::Transport(const FleetOptions& options) : options_(options) {}
Transport::~Transport() = default;

absl::StatusOr<std::unique_ptr<Transport>> Transport::Open(
    const std::vector<std::string>& addresses, const FleetOptions& options) {
  std::unique_ptr<Transport> transport(new Transport(options));
  std::vector<std::string> copies;
  for (const std::string& address : addresses) {
    const std::vector<std::string> own = CopiesIn(address);
    transport->peers_.push_back(
        {static_cast<int>(copies.size()), static_cast<int>(own.size()), address, address});
    copies.insert(copies.end(), own.begin(), own.end());
  }
  const int endpoints = static_cast<int>(copies.size());
  const auto ask = [self = transport.get()](int endpoint) -> std::optional<SharingOffer> {
    const auto peer = std::ranges::find_if(self->peers_, [&](const Peer& one) {
      return endpoint >= one.endpoint && endpoint < one.endpoint + one.copies;
    });
    const int shard = static_cast<int>(peer - self->peers_.begin());
    const auto info = AskOne(*self, shard);
    if (!info.ok() || self->primaries_->Of(self->endpoints(shard)) != endpoint) return std::nullopt;
    return OfferOf(*info);
  };
  ES_ASSIGN_OR_RETURN(GrpcWay grpc, NewGrpcCarrier(copies, options));
  transport->grpc_ = std::move(grpc.carrier);
  ES_ASSIGN_OR_RETURN(transport->lanes_,
                      LaneCarrier::Make(*transport->grpc_, copies, options, grpc.authorization));
  transport->shared_ =
      std::make_unique<SharedMemoryCarrier>(*transport->lanes_, endpoints, ask, grpc.authorization);
  transport->carrier_ =
      std::make_unique<DirectCarrier>(*transport->shared_, endpoints, grpc.authorization);
  transport->primaries_ = std::make_unique<Primaries>(*transport->grpc_, endpoints);
  transport->Expect(std::vector<Expectation>(addresses.size()));
  return transport;
}

Endpoints Transport::endpoints(int shard) const {
  return {peers_[shard].endpoint, peers_[shard].copies};
}

void Transport::Expect(std::vector<Expectation> expectations) {
  const MutexLock lock(mutex_);
  expectations_ = std::move(expectations);
}

std::vector<Expectation> Transport::expectations() const {
  const MutexLock lock(mutex_);
  return expectations_;
}

void Transport::NoteLineage(int shard, const Expectation& met) {
  const MutexLock lock(mutex_);
  if (expectations_[shard].epoch == met.epoch) expectations_[shard] = met;
}

void Transport::Reorder(std::span<const int> indices) {
  std::vector<Peer> ordered(peers_.size());
  for (int i = 0; i < size(); ++i) {
    peers_[i].label = absl::StrCat("shard ", indices[i], " (", address(i), ")");
    ordered[indices[i]] = std::move(peers_[i]);
  }
  peers_ = std::move(ordered);
}

void Transport::Share(int shard, const SharingOffer& offer) {
  const Endpoints all = endpoints(shard);
  for (int copy = 0; options_.lanes && offer.takes_lanes && copy < all.count; ++copy)
    lanes_->Accept(all.first + copy);
  if (!options_.share_memory) return;
  const int primary = primaries_->Of(all);
  shared_->Accept(primary, offer);
  carrier_->Accept(primary, offer.local_key);
  for (int copy = 0; copy < all.count; ++copy) shared_->AcceptLike(all.first + copy, primary);
}

bool Transport::HandsOver(Workspace& workspace) const {
  return carrier_->HandsOver(workspace.pools());
}

bool Transport::SharesDevice(Workspace& workspace) const {
  return carrier_->SharesDevice(workspace.pools());
}

absl::StatusOr<wire::Payload> Transport::NewPayload(int shard, Workspace& workspace, int64_t size) {
  return carrier_->NewPayload(primaries_->Of(endpoints(shard)), workspace.pools(), size);
}

std::optional<std::chrono::milliseconds> Transport::PauseOf(int shard,
                                                            std::chrono::milliseconds otherwise) {
  const absl::StatusOr<v1::ShardInfo> info = AskOne(*this, shard);
  if (!info.ok() || !info->paused()) return std::nullopt;
  return info->paused_ms() > 0 ? std::chrono::milliseconds(info->paused_ms()) : otherwise;
}

bool Transport::HasOutdated(std::span<const ShardCall> calls) const {
  return outdated_ && std::ranges::any_of(calls, absl::IsAborted, &ShardCall::status);
}

bool Transport::LookForResize() {
  if (version_ == 0 || outdated_) return outdated_;
  const absl::StatusOr<v1::ShardInfo> info = AskOne(*this, 0, kLongestLook);
  if (info.ok() && info->membership().version() > version_) MarkOutdated();
  return outdated_;
}

void Transport::Count(const Statistics& more) {
  const MutexLock lock(totals_->mutex);
  totals_->statistics += more;
}

Statistics Transport::statistics() const {
  const MutexLock lock(totals_->mutex);
  return totals_->statistics;
}

std::vector<ShardTimes> Transport::shard_times() const {
  const MutexLock lock(totals_->mutex);
  std::vector<ShardTimes> times = totals_->shards;
  times.resize(size());
  for (int shard = 0; shard < size(); ++shard) times[shard].address = address(shard);
  return times;
}

}  // namespace embedshard::client
