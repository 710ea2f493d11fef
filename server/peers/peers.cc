#include "server/peers/peers.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/carriers/shared/sharing_offer.h"
#include "client/transport/addresses.h"
#include "client/transport/transport.h"
#include "wire/copies.h"

namespace embedshard::server {
namespace {

class TransportLink final : public Link {
 public:
  explicit TransportLink(std::unique_ptr<client::Transport> transport)
      : transport_(std::move(transport)) {
    transport_->Share(0, {.takes_lanes = true});
  }

  const std::string& address() const override { return transport_->address(0); }

  absl::Status Call(const LinkCall& call) override {
    client::ShardCall own{&call.request, &call.reply, call.payload};
    transport_->Exchange({.path = call.path,
                          .timeout = call.timeout,
                          .interrupted = &call.interrupted,
                          .pools = call.pools},
                         {&own, 1});
    return own.status;
  }

 private:
  const std::unique_ptr<client::Transport> transport_;
};

absl::StatusOr<std::shared_ptr<Link>> OpenLink(const std::string& address,
                                               const PeerSettings::Identity& identity) {
  const FleetOptions options{
      .credentials = {identity.tls_ca_file, identity.tls_cert_file, identity.tls_key_file,
                      identity.tls_server_name, identity.token_file},
      .share_memory = false};
  ES_ASSIGN_OR_RETURN(auto transport, client::Transport::Open({address}, options));
  return std::make_shared<TransportLink>(std::move(transport));
}

// The flag has this shard's copies, or every shard's.
absl::StatusOr<std::vector<std::string>> CopiesOf(const PeerSettings& settings, ShardId shard) {
  const bool tls = !settings.to_peers.tls_ca_file.empty();
  if (client::IsAddressPattern(settings.peers)) {
    ES_ASSIGN_OR_RETURN(const auto all, client::ExpandAddressPattern(
                                            settings.peers, shard.index + 1,
                                            settings.count != 0 ? settings.count : 2, tls));
    return client::CopiesIn(all.back());
  }
  ES_ASSIGN_OR_RETURN(std::vector<std::string> all, client::ParseAddresses(settings.peers, tls));
  if (all.size() == 1) return client::CopiesIn(all[0]);
  if (settings.peers.find('|') == std::string::npos) return all;
  if (std::ssize(all) == shard.count) return client::CopiesIn(all[shard.index]);
  return absl::InvalidArgumentError(absl::StrFormat(
      "got the copies of %d shards, want those of this one or of all %d", all.size(), shard.count));
}

absl::Status OpenCopies(const PeerSettings& settings, ShardId shard, ReplicaOptions& options) {
  ES_ASSIGN_OR_RETURN(const std::vector<std::string> copies, CopiesOf(settings, shard));
  const int count = static_cast<int>(copies.size());
  if (count < 2 || count > wire::kMostCopies || (settings.count != 0 && count != settings.count)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "got %d copies of the shard, want %s, with this one among them, as in a:7470|b:7470", count,
        settings.count != 0 ? absl::StrCat(settings.count, " (--replica_count)") : "2 or 3"));
  }
  if (settings.index >= count) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "got %d copies of the shard, but --replica_index is %d", count, settings.index));
  }
  options.peers.resize(count);
  for (int replica = 0; replica < count; ++replica) {
    if (replica == settings.index) continue;
    ES_ASSIGN_OR_RETURN(options.peers[replica], OpenLink(copies[replica], settings.to_peers));
  }
  return absl::OkStatus();
}

absl::Status OpenArbiter(const PeerSettings& settings, ReplicaOptions& options) {
  absl::string_view rest = settings.arbiter;
  if (absl::ConsumePrefix(&rest, "file://") && !rest.empty()) {
    options.folder = std::string(rest);
    return absl::OkStatus();
  }
  if (!absl::ConsumePrefix(&rest, "etcd://")) {
    return absl::InvalidArgumentError(
        absl::StrFormat("got '%s', want etcd://HOST:PORT or file:///FOLDER", settings.arbiter));
  }
  const std::pair<std::string, std::string> parts = absl::StrSplit(rest, absl::MaxSplits('/', 1));
  const absl::string_view prefix = absl::StripSuffix(parts.second, "/");
  options.etcd_prefix = absl::StrCat("/", prefix.empty() ? "embedshard" : prefix);
  ES_ASSIGN_OR_RETURN(
      const auto members,
      client::ParseAddresses(parts.first, !settings.to_arbiter.tls_ca_file.empty()));
  for (const std::string& member : members) {
    ES_ASSIGN_OR_RETURN(options.etcd.emplace_back(), OpenLink(member, settings.to_arbiter));
  }
  return absl::OkStatus();
}

absl::Status InFlag(const char* flag, const absl::Status& status) {
  return {status.code(), absl::StrCat(flag, ": ", status.message())};
}

}  // namespace

Dial DialShards(const PeerSettings& settings, const std::string& token_file) {
  PeerSettings::Identity identity = settings.to_peers;
  identity.token_file = token_file;
  return [identity](const std::string& address) -> absl::StatusOr<std::shared_ptr<Link>> {
    const bool tls = !identity.tls_cert_file.empty();
    if (tls && identity.tls_ca_file.empty()) {
      return absl::FailedPreconditionError("with TLS, a resize needs --peer_tls_ca_file");
    }
    ES_ASSIGN_OR_RETURN(const auto parsed, client::ParseAddresses(address, tls));
    if (parsed.size() != 1) return absl::InvalidArgumentError("want the address of one shard");
    return OpenLink(parsed[0],
                    tls ? identity : PeerSettings::Identity{.token_file = identity.token_file});
  };
}

absl::StatusOr<ReplicaOptions> OpenPeers(const PeerSettings& settings, ShardId shard) {
  ReplicaOptions options{.index = settings.index,
                         .failover_timeout = settings.failover_timeout,
                         .peers_have_tokens = !settings.to_peers.token_file.empty()};
  ES_RETURN_IF_ERROR(InFlag("--peers", OpenCopies(settings, shard, options)));
  if (!settings.arbiter.empty())
    ES_RETURN_IF_ERROR(InFlag("--arbiter", OpenArbiter(settings, options)));
  return options;
}

}  // namespace embedshard::server
