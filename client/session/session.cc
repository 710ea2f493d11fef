#include "client/session/session.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/allocator.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "client/session/ride.h"
#include "client/transport/discovery.h"
#include "client/transport/fork.h"
#include "client/transport/interruption.h"
#include "embedshard/client/table.h"
#include "embedshard/v1/shard.pb.h"

namespace embedshard::client {

v1::TableRef RefOf(const TableState& table) {
  v1::TableRef ref;
  ref.set_name(table.definition.name);
  ref.set_instance(table.instance);
  return ref;
}

Session::Session(FleetOptions options) : options_(std::move(options)), source_(NewRandomName()) {}

absl::StatusOr<std::shared_ptr<Session>> Session::Open(const FleetOptions& options) {
  if (options.tune_allocator) KeepFreedMemory();
  ES_ASSIGN_OR_RETURN(std::unique_ptr<Transport> transport, OpenTransport(options, /*wait=*/true));
  std::vector<SharingOffer> offers;
  std::vector<ShardStatus> shards =
      AskShards(*transport, options.connect_timeout, options.connect_timeout, &offers);
  for (const ShardStatus& shard : shards) ES_RETURN_IF_ERROR(CheckAnswered(shard, options));
  ES_RETURN_IF_ERROR(CheckFleet(shards));

  std::shared_ptr<Session> session(new Session(options), DeleteUnlessForked<Session>);
  std::vector<int> indices;
  for (const auto& [address, info] : shards) {
    transport->Share(std::ssize(indices), offers[indices.size()]);
    indices.push_back(info->index);
    session->max_message_bytes_ = std::min(session->max_message_bytes_, info->max_message_bytes);
    session->max_update_ = {std::min(session->max_update_.bytes, info->max_update_bytes),
                            std::min(session->max_update_.ids, info->max_update_ids)};
  }
  session->takes_packed_ = offers[0].takes_packed;
  session->takes_rides_ = std::ranges::all_of(offers, &SharingOffer::takes_lanes);
  const char* const hold = std::getenv("EMBEDSHARD_HOLD_UPDATES");
  session->holds_updates_ = offers.size() > 1 &&
                            (hold == nullptr || std::string_view(hold) != "0") &&
                            std::ranges::all_of(offers, &SharingOffer::holds_updates);
  transport->Reorder(indices);
  session->transport_ = std::move(transport);
  session->TakeUp(shards, session->transport_->expectations(), /*restores=*/true);
  return session;
}

absl::StatusOr<Workspace*> Session::WorkspaceOn(int gpu) {
  ES_RETURN_IF_ERROR(CheckNotForked());
  const MutexLock lock(mutex_);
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

void Session::TakeUp(const std::vector<ShardStatus>& shards, std::span<const Expectation> before,
                     bool restores) {
  const MutexLock lock(mutex_);
  whole_ = CheckHoldsAllUpdates(shards);
  std::vector<Expectation> expected = transport_->expectations();
  for (const auto& [address, info] : shards) {
    Expectation& own = expected[info->index];
    const bool same_epoch = own.epoch == info->epoch;
    if (restores || (!same_epoch && !info->restored)) {
      own = {info->epoch, wire::Lineage::Of(info->runs)};
      if (!same_epoch) lone_writers_.clear();
    } else if (const absl::Status current = before[info->index].lineage.CheckAmong(info->runs);
               same_epoch && !current.ok()) {
      whole_.Update(
          {current.code(), absl::StrCat(transport_->label(info->index), ": ", current.message())});
    }
  }
  transport_->Expect(std::move(expected));
  NoteChange();
}

absl::Status Session::JoinFleet(const std::vector<ShardStatus>& shards) const {
  v1::JoinFleetRequest request;
  std::vector<int> nameless;
  for (const auto& [address, info] : shards) {
    if (info->fleet != 0) request.set_fleet(info->fleet);
    if (info->fleet == 0 && !info->runs.empty()) nameless.push_back(info->index);  // Not 0.1.0.
  }
  if (request.fleet() == 0) request.set_fleet(NewRandomName());
  for (const int shard : nameless) {  // The first settles races.
    const auto reply = CallOne<v1::JoinFleetResponse>(shard, "Shard/JoinFleet", request);
    // A client that may only look up can still attach to a table.
    if (absl::IsPermissionDenied(reply.status()) || absl::IsUnimplemented(reply.status())) break;
    ES_RETURN_IF_ERROR(reply.status());
    request.set_fleet(reply->fleet());
  }
  return absl::OkStatus();
}

absl::Status Session::Refresh(bool restores) {
  const std::vector<Expectation> before = transport_->expectations();
  const std::vector<ShardStatus> shards =
      AskShards(*transport_, options_.timeout, options_.retry_timeout);
  for (int i = 0; i < shard_count(); ++i) {
    ES_ASSIGN_OR_RETURN(const ShardInfo info, absl::StatusOr<ShardInfo>(shards[i].info));
    if (info.index != i || info.count != shard_count()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "%s is now shard %d of %d; connect again", transport_->label(i), info.index, info.count));
    }
  }
  if (const absl::Status one = CheckFleet(shards); !one.ok()) {
    return absl::FailedPreconditionError(one.message());
  }
  TakeUp(shards, before, restores);
  return restores || !CheckWhole().ok() ? absl::OkStatus() : JoinFleet(shards);
}

absl::Status Session::CheckWhole() const {
  ES_RETURN_IF_ERROR(CheckNotForked());
  const MutexLock lock(mutex_);
  return whole_;
}

absl::Status Session::CatchUp() {
  ES_RETURN_IF_ERROR(CheckWhole());
  return pipeline_.AwaitAll(Pipeline::Kind::kStep, options_.interrupted);
}

absl::Status Session::CheckNotInterrupted() const {
  return options_.interrupted && options_.interrupted() ? Interrupted() : absl::OkStatus();
}

// With several shards, or across a network, each feature has to be divided or go its cheaper way.
bool Session::SendsPacked(Workspace& workspace) const {
  return shard_count() == 1 && takes_packed_ && !options_.wire_dtype &&
         transport_->SharesDevice(workspace);
}

void Session::WantTickets(std::span<v1::LookupRequest> requests) {
  const int64_t sequence = ++lookups_;
  for (v1::LookupRequest& request : requests) {
    request.set_want_ticket(true);
    request.set_source(source_);
    request.set_sequence(sequence);
  }
}

void Session::AfterNextStep(std::weak_ptr<const std::function<void()>> then) {
  const MutexLock lock(mutex_);
  std::erase_if(after_step_, [](const auto& other) { return other.expired(); });
  after_step_.push_back(std::move(then));
}

void Session::NoteStep() {
  NoteChange();
  MutexLock lock(mutex_);
  const auto due = std::exchange(after_step_, {});
  lock.unlock();
  for (const auto& weak : due) {
    if (const auto then = weak.lock()) (*then)();
  }
}

bool Session::WantsRide() const {
  const MutexLock lock(mutex_);
  return takes_rides_ && ride_.expired();
}

void Session::OfferRide(std::weak_ptr<Ride> ride) {
  const MutexLock lock(mutex_);
  ride_ = std::move(ride);
}

std::shared_ptr<Ride> Session::TakeRide() {
  const MutexLock lock(mutex_);
  std::shared_ptr<Ride> ride = std::exchange(ride_, {}).lock();
  if (ride != nullptr) ride->changes = changes_ + 1;
  return ride;
}

Session::LoneWriter Session::TakeLoneWriter() {
  const MutexLock lock(mutex_);
  if (lone_writers_.empty()) return {NewRandomName()};
  const LoneWriter writer = lone_writers_.back();
  lone_writers_.pop_back();
  return writer;
}

void Session::ReturnLoneWriter(LoneWriter writer) {
  const MutexLock lock(mutex_);
  lone_writers_.push_back(writer);
}

CallOptions Session::OptionsFor(const char* method, Workspace* workspace) const {
  return {absl::StrCat("/embedshard.v1.", method), options_.timeout, options_.retry_timeout,
          workspace};
}

}  // namespace embedshard::client
