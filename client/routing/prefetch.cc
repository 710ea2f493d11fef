#include "client/routing/prefetch.h"

#include <utility>

#include "base/status_macros.h"
#include "client/session/ride.h"
#include "client/transport/fork.h"

namespace embedshard::client {

std::shared_ptr<Prefetch> Prefetch::Start(std::shared_ptr<Connection> connection,
                                          std::unique_ptr<PendingLookup> lookup, bool exact) {
  // On the shard's own device there is no transfer to hide, and the two would take turns at it.
  const std::shared_ptr<Session> session = connection->session();
  const bool ahead = !session->transport().SharesDevice(lookup->workspace());
  std::shared_ptr<Prefetch> self(new Prefetch(std::move(connection), std::move(lookup), exact),
                                 DeleteUnlessForked<Prefetch>);
  if (!exact) {
    self->Launch();
  } else if (ahead) {
    if (session->takes_rides() && !session->context().HasRide()) self->SendAhead();
    self->connection_->context().AfterNextStep(
        std::shared_ptr<const std::function<void()>>(self, &self->launch_));
  }
  return self;
}

Prefetch::~Prefetch() {
  abandoned_ = true;
  const MutexLock lock(mutex_);
  if (task_) task_->result.wait();
}

void Prefetch::SendAhead() {
  const MutexLock lock(mutex_);
  ride_ = std::make_shared<Ride>(&lookup_->workspace());
  task_ = connection_->context().pipeline().Start(Pipeline::Kind::kLookup, [this, ride = ride_] {
    return lookup_->Hold(*ride, &ask_abandoned_);
  });
  connection_->context().OfferRide(ride_);
}

void Prefetch::Launch() {
  const MutexLock lock(mutex_);
  if (!may_launch_) return;
  changes_ = connection_->context().changes();
  const auto fetch = [this, changes = changes_, ride = std::exchange(ride_, nullptr),
                      holding = task_] {
    if (holding != nullptr) holding->result.wait();
    const bool arrived = ride && ride->stage == Ride::Stage::kArrived && ride->changes == changes;
    return arrived ? lookup_->FetchFrom(*ride) : lookup_->Fetch(&ask_abandoned_);
  };
  task_ = connection_->context().pipeline().Start(Pipeline::Kind::kLookup, fetch);
}

absl::Status Prefetch::Finish(std::span<const MatrixView> outputs, std::vector<SavedFeature>* saved,
                              uintptr_t stream, bool in_stream_order) {
  ES_RETURN_IF_ERROR(CheckNotForked());
  if (saved != nullptr) saved->clear();
  ES_RETURN_IF_ERROR(lookup_->CheckOutputs(outputs));
  if (exact_) ES_RETURN_IF_ERROR(connection_->session()->CatchUp());
  MutexLock lock(mutex_);
  may_launch_ = false;
  ride_ = nullptr;
  const Pipeline::Handle task = task_;
  bool fetched = task != nullptr && (!exact_ || changes_ == connection_->context().changes());
  lock.unlock();
  if (task != nullptr) {
    ES_RETURN_IF_ERROR(Pipeline::Await(*task, connection_->context().options().interrupted));
    if (!exact_) ES_RETURN_IF_ERROR(task->result.get());
    fetched &= task->result.get().ok();
  }
  if (finished_.exchange(true)) {
    return absl::FailedPreconditionError("the prefetch has been finished before");
  }
  if (in_stream_order) lookup_->FinishInStreamOrder();
  ES_RETURN_IF_ERROR(fetched ? lookup_->Finish(outputs, stream)
                             : lookup_->FetchInto(outputs, stream));
  if (saved != nullptr) *saved = lookup_->saved();
  return absl::OkStatus();
}

}  // namespace embedshard::client
