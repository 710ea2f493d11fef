#include "server/resizing/resizer.h"

#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/log/log.h"
#include "base/status_macros.h"
#include "server/checkpoint/saved_writers.h"
#include "server/request/decode.h"
#include "server/resizing/parcels.h"

namespace embedshard::server {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr seconds kLease(10);
// Trainers wait while a shard is prepared, so its client has only this long for the next call.
constexpr seconds kLongestFreeze(3);
constexpr seconds kLongestQuestion(2);
constexpr seconds kLongestLeaving(20);
constexpr seconds kBetweenLooks(1);

absl::Status GivenUp() { return absl::AbortedError("the resize has been given up"); }

absl::Status CheckPlan(const v1::ResizePlan& plan, const Shard& shard) {
  ES_RETURN_IF_ERROR(CheckMembership(plan.next()));
  const int32_t index = shard.id().index;
  if (plan.next().resize() == 0 || plan.next().version() < 2 || plan.shard_count() < 1 ||
      plan.chunk_bytes() < (64 << 10) || plan.chunk_bytes() > (64 << 20) || plan.fleet() == 0 ||
      index >= std::max(plan.shard_count(), plan.next().shard_count())) {
    return absl::InvalidArgumentError(
        "want a plan with a name, a fleet, a later version, a chunk of 64 KiB to 64 MiB, and a "
        "place for this shard");
  }
  if (plan.space() != kEveryNamespace && plan.next().shard_count() != plan.shard_count()) {
    return absl::InvalidArgumentError(
        "a plan for one namespace cannot change the number of shards");
  }
  const bool joins = index >= plan.shard_count();
  const bool has_tables = !shard.HeldTables().empty();
  if (shard.fleet() == plan.fleet() || (shard.fleet() == 0 && !(joins && has_tables))) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError("it is a shard of another fleet");
}

}  // namespace

absl::StatusOr<std::shared_ptr<Resizer::Run>> Resizer::Find(uint64_t resize, bool renew) {
  const MutexLock lock(mutex_);
  if (run_ == nullptr || run_->plan.next().resize() != resize) return GivenUp();
  if (renew) run_->renewed = Clock::now();
  return run_;
}

// Only shard 0 can end a resize that has been prepared.
absl::Status Resizer::CheckReachesShardZero(Run& run, Pacer& pacer) const {
  const v1::ResizePlan& plan = run.plan;
  if (shard_.id().index == 0 && plan.space() != kEveryNamespace) return absl::OkStatus();
  const v1::GetShardInfoRequest question;
  v1::ShardInfo first;
  const absl::Status reached = run.links.Call(
      0, {"/embedshard.v1.Shard/GetShardInfo", question, first, kLease / 2}, pacer.stop);
  ES_RETURN_IF_ERROR(pacer.CheckGoingOn());
  if (!reached.ok() || first.shard_index() != 0 || first.fleet() != plan.fleet()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("it cannot reach shard 0 at %s; the shards must reach each other at the "
                        "addresses given (%s)",
                        plan.next().members(0).address(),
                        reached.ok() ? "another shard is there" : reached.message()));
  }
  // A shard that takes itself to be joining drops its tables, and only shard 0 can say that it is.
  if (first.shard_count() != plan.shard_count() ||
      first.membership().version() >= plan.next().version()) {
    return absl::AbortedError("the plan is out of date: the fleet has been resized since");
  }
  return absl::OkStatus();
}

absl::Status Resizer::Begin(Run& run, Pacer& pacer) {
  const v1::ResizePlan& plan = run.plan;
  ES_RETURN_IF_ERROR(CheckReachesShardZero(run, pacer));
  const Transition& transition = state_.transition();
  ES_RETURN_IF_ERROR(transition.CheckCurrent(plan));
  if (shard_.id().index >= plan.shard_count()) {  // It may have rows from an earlier time here.
    for (const SharedTable& table : shard_.HeldTables()) {
      const TablePartition& own = *table->first();
      ES_RETURN_IF_ERROR(state_.Apply(change::DropTable{own.space(), own.name()}).status());
    }
  }
  return state_.Apply(change::BeginResize{plan}).status();
}

absl::Status Resizer::Handle(const v1::ResizePlan& request, v1::Progress& reply) {
  MutexLock lock(mutex_);
  if (run_ == nullptr) {
    if (request.next().resize() == ended_ || leaving_) return GivenUp();
    // This comes first, as a resize that is being given up may not yet have dropped its tables.
    if (busy()) return absl::AbortedError("another resize is under way");
    ES_RETURN_IF_ERROR(CheckPlan(request, shard_));
    busy_ = true;
    run_ = std::make_shared<Run>(request, dial_);
    run_->beginning.emplace(run_->stop.get_token(),
                            std::bind_front(&Resizer::Begin, this, std::ref(*run_)));
    Log(Level::kInfo, request.space() != kEveryNamespace
                          ? "begins to alter a table"
                          : absl::StrFormat("begins a resize from %d shards to %d",
                                            request.shard_count(), request.next().shard_count()));
  }
  lock.unlock();
  ES_ASSIGN_OR_RETURN(const std::shared_ptr<Run> run, Find(request.next().resize()));
  return run->beginning->Await(reply);
}

absl::Status Resizer::Handle(const v1::MoveRowsRequest& request, v1::Progress& reply) {
  ES_ASSIGN_OR_RETURN(const std::shared_ptr<Run> run, Find(request.resize()));
  if (request.only_renew()) return absl::OkStatus();
  MutexLock lock(mutex_);
  if (run_ != run) return GivenUp();
  if (!run->beginning->succeeded()) return absl::FailedPreconditionError("it has not been begun");
  ES_RETURN_IF_ERROR(state_.transition().CheckCurrent(run->plan));
  if (run->mover == nullptr) {
    run->mover = std::make_unique<Mover>(run->plan, shard_, run->links, pace_, sent_bytes_);
  }
  Mover& mover = *run->mover;
  lock.unlock();
  return mover.AwaitNearEnd(reply);
}

absl::Status Resizer::Put(const v1::PutRowsRequest& request, const wire::Payload& payload) {
  ES_ASSIGN_OR_RETURN(const std::shared_ptr<Run> run, Find(request.resize(), /*renew=*/false));
  if (request.sender() < 0 || request.sender() >= run->plan.shard_count() || payload.foreign()) {
    return absl::InvalidArgumentError("want a shard of the fleet, and no shared buffer");
  }
  const MutexLock lock(changing_);
  if (run->stop.stop_requested()) return GivenUp();
  int64_t& latest = run->rounds[request.sender()];
  if (request.round() < latest) return absl::OkStatus();
  latest = request.round();
  return Unpack(request, payload, state_);
}

absl::Status Resizer::Freeze(const v1::PrepareResizeRequest& request, const Run& run) {
  const Transition& transition = state_.transition();
  if (transition.joining()) {
    ES_ASSIGN_OR_RETURN(WriterRegistry::Saved writers,
                        Decode(request.inheritance().ledger(), shard_));
    if (checkpointers_.JoinFleet(run.plan.fleet()) != run.plan.fleet()) {
      return absl::FailedPreconditionError("it is a shard of another fleet");
    }
    for (const v1::ResizePlan::Table& table : run.plan.tables()) {
      ES_RETURN_IF_ERROR(checkpointers_.NoteServing(table.space()));
    }
    ES_RETURN_IF_ERROR(state_.Apply(change::LoadWriters{std::move(writers)}).status());
  } else {
    ES_RETURN_IF_ERROR(checkpointers_.CheckAtRest(run.plan.space(), request.lease()));
    ES_RETURN_IF_ERROR(transition.CheckCurrent(run.plan));
  }
  change::PrepareResize prepare{request.inheritance()};
  prepare.inheritance.clear_ledger();
  return state_.Apply(std::move(prepare)).status();
}

absl::Status Resizer::Handle(const v1::PrepareResizeRequest& request,
                             v1::PrepareResizeResponse& reply) {
  ES_ASSIGN_OR_RETURN(const std::shared_ptr<Run> run, Find(request.resize()));
  const Transition& transition = state_.transition();
  MutexLock lock(mutex_);
  prepared_ = Clock::now();
  settled_ = false;
  Mover* const mover = run->mover.get();
  lock.unlock();
  if (mover == nullptr) return absl::FailedPreconditionError("its rows have not been moved");
  if (!transition.joining())
    ES_RETURN_IF_ERROR(checkpointers_.CheckAtRest(run->plan.space(), request.lease()));
  v1::Progress& progress = *reply.mutable_progress();
  ES_RETURN_IF_ERROR(mover->AwaitEnd(progress));
  if (!progress.done()) return absl::OkStatus();

  lock.lock();
  if (run_ != run) return GivenUp();
  for (const auto until = Clock::now() + LongTask::kPatience; !freeze_.Close();
       std::this_thread::sleep_for(std::chrono::microseconds(100))) {
    progress.set_done(Clock::now() < until);
    if (!progress.done()) return absl::OkStatus();
  }
  if (!transition.prepared()) ES_RETURN_IF_ERROR(Freeze(request, *run));
  prepared_ = Clock::now();
  if (shard_.id().index != 0 || run->plan.next().shard_count() <= run->plan.shard_count()) {
    return absl::OkStatus();
  }
  *reply.mutable_inheritance() = InheritanceOf(shard_);
  ES_ASSIGN_OR_RETURN(*reply.mutable_inheritance()->mutable_ledger(),
                      Encode(state_.writers().Save(), shard_));
  return absl::OkStatus();
}

void Resizer::EndRun() {
  if (run_ == nullptr) return;
  const std::shared_ptr<Run> run = std::exchange(run_, nullptr);
  ended_ = run->plan.next().resize();
  run->stop.request_stop();
  run->beginning->Wait();
  if (run->mover != nullptr) run->mover->Stop();
  // Closing its connections takes a while, for which trainers are not to wait.
  retiring_.Post([run] {});
}

absl::Status Resizer::End(bool commit) {
  const Transition& transition = state_.transition();
  if (commit && !transition.prepared()) {
    return absl::FailedPreconditionError("the shard has not been prepared");
  }
  EndRun();
  const bool joining = transition.joining();
  const bool prepared = transition.prepared();
  const std::shared_ptr<const v1::ResizePlan> plan = transition.plan();
  if (plan != nullptr) {
    const MutexLock lock(changing_);
    ES_RETURN_IF_ERROR(state_.Apply(change::EndResize{commit}).status());
    const std::string done =
        plan->space() != kEveryNamespace
            ? "has altered a table"
            : absl::StrFormat("has been resized: the fleet has %d shards", shard_.id().count);
    Log(Level::kInfo, commit ? done : "has given a resize or an alter up");
  }
  if (commit) checkpointers_.WriteMembership();
  if (commit ? !shard_.id().is_member() : joining) checkpointers_.NoteEmpty();
  if (prepared) checkpointers_.EndResizeLease(plan->space());
  busy_ = false;
  freeze_.Open();
  return absl::OkStatus();
}

absl::Status Resizer::Handle(const v1::EndResizeRequest& request, v1::EndResizeResponse& reply) {
  MutexLock lock(mutex_);
  const std::shared_ptr<const v1::ResizePlan> plan = state_.transition().plan();
  if ((plan != nullptr && plan->next().resize() == request.resize()) ||
      (run_ != nullptr && run_->plan.next().resize() == request.resize())) {
    ES_RETURN_IF_ERROR(End(request.commit()));
  }
  ended_ = request.resize();  // Even if this has overtaken the call that would begin it.
  settled_ |= request.await_freeing() && run_ == nullptr;
  const v1::Membership membership = shard_.membership();
  lock.unlock();
  reply.set_version(membership.version());
  reply.set_resize(membership.resize());
  if (request.await_freeing()) shard_.AwaitFollowUps();
  return absl::OkStatus();
}

absl::StatusOr<bool> Resizer::AskShardZero(const v1::ResizePlan& plan) const {
  v1::EndResizeRequest request;
  request.set_resize(plan.next().resize());
  v1::EndResizeResponse reply;
  ES_RETURN_IF_ERROR(
      ShardLinks(dial_, plan.next())
          .Call(0, {"/embedshard.v1.Resizes/EndResize", request, reply, kLongestQuestion}, {}));
  // No other resize can pass a shard of the old fleet, or one that has joined.
  const bool joins = shard_.id().index >= plan.shard_count();
  return joins ? reply.resize() == request.resize() : reply.version() >= plan.next().version();
}

void Resizer::Expire(Clock::time_point now) {
  if (!mutex_.try_lock()) return;
  const MutexLock lock(mutex_, std::adopt_lock);
  const Transition& transition = state_.transition();
  if (!busy()) {
    // It may have been killed in a resize, and started again before that was committed.
    if (now - looked_ < kBetweenLooks || shard_.standing(kEveryNamespace).needs_restore.empty())
      return;
    looked_ = now;
    if (!checkpointers_.paused() && shard_.HeldTables().empty())
      checkpointers_.ReadMembership().IgnoreError();
    return;
  }
  const bool prepared = transition.prepared();
  if (run_ != nullptr && !leaving_ &&
      (prepared ? now - prepared_ < kLongestFreeze : now - run_->renewed.load() < kLease)) {
    return;
  }
  if (!prepared || shard_.id().index == 0) return End(/*commit=*/false).IgnoreError();
  const std::shared_ptr<const v1::ResizePlan> plan = transition.plan();
  if (!answer_.valid()) {
    asked_ = plan->next().resize();
    answer_ = std::async(std::launch::async, [this, plan] { return AskShardZero(*plan); });
  } else if (answer_.wait_for(seconds(0)) == std::future_status::ready) {
    const absl::StatusOr<bool> committed = answer_.get();
    if (!committed.ok())
      Log(Level::kWarning, "waits to hear what has become of a resize", committed.status());
    if (committed.ok() && asked_ == plan->next().resize()) End(*committed).IgnoreError();
  }
}

void Resizer::Leave() {
  MutexLock lock(mutex_);
  leaving_ = true;
  // The others may be stopping too, and need shard 0's answer.
  const Clock::time_point lingers =
      shard_.id().index == 0 && !settled_ ? prepared_ + kLongestFreeze : Clock::time_point();
  lock.unlock();
  for (const auto until = Clock::now() + kLongestLeaving;
       Clock::now() < (busy() && shard_.health().ok() ? until : lingers);
       std::this_thread::sleep_for(milliseconds(10))) {
    Expire(Clock::now());
  }
}

void Resizer::StepDown() {
  if (!busy_) return;
  const MutexLock lock(mutex_);
  EndRun();
  busy_ = false;
  freeze_.Open();
}

}  // namespace embedshard::server
