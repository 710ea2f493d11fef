#include "client/session/context.h"

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "client/carriers/interruption.h"
#include "client/session/ride.h"
#include "client/transport/fork.h"
#include "embedshard/client/table.h"
#include "embedshard/v1/shard.pb.h"

namespace embedshard::client {

Context::Context(FleetOptions options) : options_(std::move(options)), source_(NewRandomName()) {}

absl::StatusOr<Workspace*> Context::WorkspaceOn(int gpu) {
  ES_RETURN_IF_ERROR(CheckNotForked());
  const MutexLock lock(mutex_);
  std::unique_ptr<Workspace>& workspace = workspaces_[gpu];
  if (workspace != nullptr) return workspace.get();
  const std::string device = gpu == kHost ? "cpu" : absl::StrCat("cuda:", gpu);
  ES_ASSIGN_OR_RETURN(auto backend, kernels::OpenBackend(device, options_.cpu_threads));
  ES_ASSIGN_OR_RETURN(workspace, Workspace::Open(gpu, std::move(backend)));
  return workspace.get();
}

bool Context::BytesCost(Workspace& workspace, bool now) {
  const MutexLock lock(mutex_);
  return bytes_cost_.try_emplace(&workspace, now).first->second;
}

absl::Status Context::CheckNotInterrupted() const {
  return options_.interrupted && options_.interrupted() ? Interrupted() : absl::OkStatus();
}

void Context::WantTickets(std::span<v1::LookupRequest> requests) {
  const int64_t sequence = ++lookups_;
  for (v1::LookupRequest& request : requests) {
    request.set_want_ticket(true);
    request.set_source(source_);
    request.set_sequence(sequence);
  }
}

void Context::AfterNextStep(std::weak_ptr<const std::function<void()>> then) {
  const MutexLock lock(mutex_);
  std::erase_if(after_step_, [](const auto& other) { return other.expired(); });
  after_step_.push_back(std::move(then));
}

void Context::NoteStep() {
  NoteChange();
  MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (const auto last = std::exchange(last_step_, now)) {
    ++step_times_.steps;
    step_times_.step_seconds += Seconds(now - *last);
  }
  const auto due = std::exchange(after_step_, {});
  lock.unlock();
  for (const auto& weak : due) {
    if (const auto then = weak.lock()) (*then)();
  }
}

TrainerTimes Context::step_times() const {
  const MutexLock lock(mutex_);
  return step_times_;
}

bool Context::HasRide() const {
  const MutexLock lock(mutex_);
  return !ride_.expired();
}

void Context::OfferRide(std::weak_ptr<Ride> ride) {
  const MutexLock lock(mutex_);
  ride_ = std::move(ride);
}

std::shared_ptr<Ride> Context::TakeRide() {
  const MutexLock lock(mutex_);
  std::shared_ptr<Ride> ride = std::exchange(ride_, {}).lock();
  if (ride != nullptr) ride->changes = changes_ + 1;
  return ride;
}

Context::LoneWriter Context::TakeLoneWriter() {
  const MutexLock lock(mutex_);
  if (lone_writers_.empty()) return {NewRandomName()};
  const LoneWriter writer = lone_writers_.back();
  lone_writers_.pop_back();
  return writer;
}

void Context::ReturnLoneWriter(LoneWriter writer) {
  const MutexLock lock(mutex_);
  lone_writers_.push_back(writer);
}

void Context::Track(const std::shared_ptr<TableState>& handle) {
  const MutexLock lock(mutex_);
  Known& known = tables_.try_emplace(handle->instance, Known{handle->definition()}).first->second;
  std::erase_if(known.handles, [](const auto& other) { return other.expired(); });
  known.handles.push_back(handle);
  handle->Redefine(known.definition, known.version);
}

void Context::NoteDefinition(uint64_t instance, const TableDefinition& definition,
                             int64_t version) {
  const MutexLock lock(mutex_);
  Known& known = tables_[instance];
  if (version < known.version) return;
  known.definition = definition;
  known.version = version;
  for (const std::weak_ptr<TableState>& weak : known.handles) {
    const std::shared_ptr<TableState> handle = weak.lock();
    if (handle != nullptr && handle->Redefine(definition, version)) ++redefinitions_;
  }
}

void Context::NoteRestore() {
  const MutexLock lock(mutex_);
  lone_writers_.clear();
  ++restores_;
}

absl::Status Context::CheckNoRestoreSince(int64_t restores) const {
  if (restores == restores_) return absl::OkStatus();
  return absl::FailedPreconditionError("the fleet has been restored in the middle of the call");
}

}  // namespace embedshard::client
