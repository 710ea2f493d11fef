#include "client/session.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "client/fork.h"
#include "client/table.h"
#include "embedshard/v1/shard.pb.h"
#include "kernels/status_macros.h"
#include "proto/allocator.h"
#include "proto/instance.h"

namespace embedshard::client {
namespace {

using std::chrono::milliseconds;

constexpr char kIndex[] = "{i}";

absl::StatusOr<ShardInfo> InfoOf(const absl::StatusOr<v1::ShardInfo>& reply) {
  ES_RETURN_IF_ERROR(reply.status());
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
                   .gpu_uuid = reply->gpu_uuid()};
}

absl::Status CheckOptions(const FleetOptions& options) {
  const auto require = [](bool holds, const char* name, int64_t value, const char* want) {
    return holds ? absl::OkStatus()
                 : absl::InvalidArgumentError(absl::StrFormat("%s is %d%s", name, value, want));
  };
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

absl::Status CheckAnswered(const ShardStatus& shard, const FleetOptions& options) {
  absl::Status status = shard.info.status();
  if (!absl::IsDeadlineExceeded(status) && !absl::IsUnavailable(status)) return status;
  return absl::UnavailableError(absl::StrFormat(
      "no shard answered at %s within %d ms; is embedshard-server running there, and with the same "
      "TLS settings? (%s)",
      shard.address, options.connect_timeout.count(), status.message()));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> OpenTransport(const FleetOptions& options, bool wait) {
  ES_RETURN_IF_ERROR(ClaimProcess());
  ES_RETURN_IF_ERROR(CheckOptions(options));
  const char* variable = std::getenv("EMBEDSHARD_ADDRESSES");
  const std::string list =
      options.addresses.empty() && variable != nullptr ? variable : options.addresses;
  if (list.empty()) {
    return absl::InvalidArgumentError(
        "got no addresses; list every shard's host:port, or set EMBEDSHARD_ADDRESSES");
  }
  std::vector<std::string> addresses = absl::StrSplit(list, ',');
  for (std::string& address : addresses) {
    absl::StripAsciiWhitespace(&address);
    if (address.find(':') == std::string::npos) {
      return absl::InvalidArgumentError(
          absl::StrFormat("got address '%s' in '%s', want host:port", address, list));
    }
  }
  if (addresses.size() > 1 || !absl::StrContains(list, kIndex)) {
    return Transport::Open(addresses, options);
  }

  const std::string pattern = std::exchange(addresses, {})[0];
  const auto add = [&] {
    addresses.push_back(absl::StrReplaceAll(pattern, {{kIndex, absl::StrCat(addresses.size())}}));
  };
  add();
  ES_ASSIGN_OR_RETURN(const auto first, Transport::Open(addresses, options));
  const ShardStatus shard = AskShards(*first, options.connect_timeout,
                                      wait ? options.connect_timeout : milliseconds(0))[0];
  ES_RETURN_IF_ERROR(CheckAnswered(shard, options));
  while (std::ssize(addresses) < shard.info->count) add();
  return Transport::Open(addresses, options);
}

std::vector<ShardStatus> AskShards(Transport& transport, milliseconds timeout,
                                   milliseconds retry_timeout) {
  const v1::GetShardInfoRequest request;
  const auto replies =
      transport.Ask<v1::ShardInfo>({"/embedshard.v1.Shard/GetShardInfo", timeout, retry_timeout},
                                   Requests(transport.size(), &request));
  std::vector<ShardStatus> shards;
  for (int i = 0; i < transport.size(); ++i) {
    shards.push_back({transport.address(i), InfoOf(replies[i])});
  }
  return shards;
}

v1::TableRef RefOf(const TableState& table) {
  v1::TableRef ref;
  ref.set_name(table.definition.name);
  ref.set_instance(table.instance);
  return ref;
}

absl::StatusOr<std::shared_ptr<Session>> Session::Open(const FleetOptions& options) {
  if (options.tune_allocator) wire::KeepFreedMemory();
  ES_ASSIGN_OR_RETURN(std::unique_ptr<Transport> transport, OpenTransport(options, /*wait=*/true));
  std::vector<ShardStatus> shards =
      AskShards(*transport, options.connect_timeout, options.connect_timeout);
  for (const ShardStatus& shard : shards) ES_RETURN_IF_ERROR(CheckAnswered(shard, options));
  ES_RETURN_IF_ERROR(CheckFleet(shards));

  std::shared_ptr<Session> session(new Session(options), DeleteUnlessForked<Session>);
  std::vector<int> indices;
  for (const auto& [address, info] : shards) {
    if (options.share_memory)
      transport->Share(std::ssize(indices), info->sharing_socket, info->gpu_uuid);
    indices.push_back(info->index);
    session->max_message_bytes_ = std::min(session->max_message_bytes_, info->max_message_bytes);
    session->max_update_ = {std::min(session->max_update_.bytes, info->max_update_bytes),
                            std::min(session->max_update_.ids, info->max_update_ids)};
  }
  transport->Reorder(indices);
  session->transport_ = std::move(transport);
  session->TakeUp(shards, /*restores=*/true);
  return session;
}

absl::StatusOr<Workspace*> Session::WorkspaceOn(int gpu) {
  ES_RETURN_IF_ERROR(CheckNotForked());
  const std::lock_guard lock(mutex_);
  std::unique_ptr<Workspace>& workspace = workspaces_[gpu];
  if (workspace != nullptr) return workspace.get();
  const std::string device = gpu == kHost ? "cpu" : absl::StrCat("cuda:", gpu);
  ES_ASSIGN_OR_RETURN(auto backend, gpu != kHost && options_.open_gpu
                                        ? options_.open_gpu(gpu)
                                        : kernels::OpenBackend(device, options_.cpu_threads));
  ES_ASSIGN_OR_RETURN(workspace, Workspace::Open(gpu, std::move(backend)));
  return workspace.get();
}

absl::Status Session::CheckSize(int shard, int64_t bytes, const char* what) const {
  if (bytes <= max_message_bytes_) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the %s %s would be at least %d bytes, want at most %d; send a smaller batch, or raise the "
      "servers' --max_message_bytes",
      what, transport_->label(shard), bytes, max_message_bytes_));
}

void Session::TakeUp(const std::vector<ShardStatus>& shards, bool restores) {
  const std::lock_guard lock(mutex_);
  whole_ = CheckHoldsAllUpdates(shards);
  for (const auto& [address, info] : shards) {
    if (transport_->epoch(info->index) == info->epoch || (info->restored && !restores)) continue;
    transport_->SetEpoch(info->index, info->epoch);
    lone_writers_.clear();
  }
}

absl::Status Session::Refresh(bool restores) {
  const std::vector<ShardStatus> shards =
      AskShards(*transport_, options_.timeout, options_.retry_timeout);
  for (int i = 0; i < shard_count(); ++i) {
    ES_ASSIGN_OR_RETURN(const ShardInfo info, absl::StatusOr<ShardInfo>(shards[i].info));
    if (info.index != i || info.count != shard_count()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "%s is now shard %d of %d; connect again", transport_->label(i), info.index, info.count));
    }
  }
  TakeUp(shards, restores);
  return absl::OkStatus();
}

absl::Status Session::CheckWhole() const {
  ES_RETURN_IF_ERROR(CheckNotForked());
  const std::lock_guard lock(mutex_);
  return whole_;
}

absl::Status Session::CatchUp() {
  ES_RETURN_IF_ERROR(CheckWhole());
  return pipeline_.AwaitAll(Pipeline::Kind::kStep, options_.interrupted);
}

Session::LoneWriter Session::TakeLoneWriter() {
  const std::lock_guard lock(mutex_);
  if (lone_writers_.empty()) return {NewInstance()};
  const LoneWriter writer = lone_writers_.back();
  lone_writers_.pop_back();
  return writer;
}

void Session::ReturnLoneWriter(LoneWriter writer) {
  const std::lock_guard lock(mutex_);
  lone_writers_.push_back(writer);
}

Trip Session::TripTo(const char* method, Workspace* workspace) const {
  return {absl::StrCat("/embedshard.v1.", method), options_.timeout, options_.retry_timeout,
          workspace};
}

}  // namespace embedshard::client
