#include "client/transport.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/peer.h"
#include "embedshard/v1/shard.pb.h"

namespace embedshard::client {
namespace {

// Smaller payloads travel in their calls as quickly as in a shared buffer.
constexpr int64_t kLargestUnshared = int64_t{64} << 10;
constexpr std::chrono::seconds kQuickQuestion(2);

absl::StatusOr<v1::ShardInfo> AskOne(Transport& transport, int shard) {
  const v1::GetShardInfoRequest request;
  std::vector<const google::protobuf::MessageLite*> requests(transport.size());
  requests[shard] = &request;
  const std::function<bool()> never;
  const Trip trip{.path = "/embedshard.v1.Shard/GetShardInfo",
                  .timeout = kQuickQuestion,
                  .interrupted = &never};
  return std::move(transport.Ask<v1::ShardInfo>(trip, requests)[shard]);
}

}  // namespace

// An update's upload and a prefetch's download may each want every lane.
Transport::Transport(const FleetOptions& options)
    : options_(options), helpers_(2 * options.connections) {}

Transport::~Transport() = default;

absl::StatusOr<std::unique_ptr<Transport>> Transport::Open(
    const std::vector<std::string>& addresses, const FleetOptions& options) {
  ES_ASSIGN_OR_RETURN(const std::shared_ptr<const Dialer> dialer, Dialer::Make(options));
  std::unique_ptr<Transport> transport(new Transport(options));
  for (const std::string& address : addresses) {
    ES_RETURN_IF_ERROR(dialer->CheckAddress(address));
    transport->peers_.emplace_back(
        new Peer{Channels(dialer, address, options.connections), address});
  }
  transport->Expect(std::vector<Expectation>(addresses.size()));
  return transport;
}

const std::string& Transport::address(int shard) const { return peers_[shard]->channels.address(); }
const std::string& Transport::label(int shard) const { return peers_[shard]->label; }

void Transport::Expect(std::vector<Expectation> expectations) {
  const std::lock_guard lock(mutex_);
  expectations_ = std::move(expectations);
}

std::vector<Expectation> Transport::expectations() const {
  const std::lock_guard lock(mutex_);
  return expectations_;
}

absl::Status Transport::CheckStillExpects(std::span<const Expectation> earlier) const {
  if (std::ranges::equal(earlier, expectations(), {}, &Expectation::epoch, &Expectation::epoch)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError("the fleet has been restored in the middle of the call");
}

void Transport::NoteLineage(int shard, const Expectation& met) {
  const std::lock_guard lock(mutex_);
  if (expectations_[shard].epoch == met.epoch) expectations_[shard] = met;
}

void Transport::Reorder(std::span<const int> indices) {
  std::vector<std::unique_ptr<Peer>> ordered(peers_.size());
  for (int i = 0; i < size(); ++i) {
    peers_[i]->label = absl::StrCat("shard ", indices[i], " (", address(i), ")");
    ordered[indices[i]] = std::move(peers_[i]);
  }
  peers_ = std::move(ordered);
}

void Transport::Share(int shard, const std::string& socket, const std::string& gpu_uuid) {
  Peer& peer = *peers_[shard];
  peer.link = peer.first_link = SharedLink::Connect(socket, gpu_uuid);
}

bool Transport::SharesDevice(Workspace& workspace) const {
  return std::ranges::all_of(peers_, [&](const std::unique_ptr<Peer>& peer) {
    return peer->first_link != nullptr && peer->first_link->SameDevice(workspace);
  });
}

std::shared_ptr<SharedLink> Transport::LinkOf(int shard) {
  Peer& peer = *peers_[shard];
  if (peer.first_link == nullptr) return nullptr;
  const std::lock_guard lock(peer.mutex);
  if (peer.link != nullptr && peer.link->alive()) return peer.link;
  if (peer.link != nullptr) peer.link->Trim();
  peer.link = nullptr;
  if (Clock::now() < peer.ask_again) return nullptr;
  if (const absl::StatusOr<v1::ShardInfo> info = AskOne(*this, shard); info.ok()) {
    peer.link = SharedLink::Connect(info->sharing_socket(), info->gpu_uuid());
  }
  peer.ask_again = Clock::now() + kQuickQuestion;
  return peer.link;
}

absl::StatusOr<wire::Payload> Transport::NewPayload(int shard, Workspace& workspace, int64_t size) {
  if (const auto link = size > kLargestUnshared ? LinkOf(shard) : nullptr) {
    if (kernels::Loan buffer = link->Borrow(workspace, size)) return wire::Payload{buffer, size};
  }
  return workspace.pools().NewPayload(size);
}

std::optional<std::chrono::milliseconds> Transport::PauseOf(int shard,
                                                            std::chrono::milliseconds otherwise) {
  const absl::StatusOr<v1::ShardInfo> info = AskOne(*this, shard);
  if (!info.ok() || !info->paused()) return std::nullopt;
  return info->paused_ms() > 0 ? std::chrono::milliseconds(info->paused_ms()) : otherwise;
}

void Transport::Count(const Statistics& more) {
  const std::lock_guard lock(mutex_);
  statistics_ += more;
}

Statistics Transport::statistics() const {
  const std::lock_guard lock(mutex_);
  return statistics_;
}

}  // namespace embedshard::client
