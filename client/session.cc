#include "client/session.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/discovery.h"
#include "client/fork.h"
#include "client/interruption.h"
#include "client/table.h"
#include "kernels/status_macros.h"
#include "proto/allocator.h"
#include "proto/instance.h"

namespace embedshard::client {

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
  ES_ASSIGN_OR_RETURN(auto backend, kernels::OpenBackend(device, options_.cpu_threads));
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

absl::Status Session::CheckNotInterrupted() const {
  return options_.interrupted && options_.interrupted() ? Interrupted() : absl::OkStatus();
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
