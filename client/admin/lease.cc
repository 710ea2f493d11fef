#include "client/admin/lease.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "client/admin/positions.h"
#include "client/carriers/warning.h"
#include "client/transport/discovery.h"
#include "client/update/healing.h"

namespace embedshard::client {
namespace {

constexpr std::chrono::milliseconds kRecheck(20);
constexpr std::chrono::seconds kWorthSaying(1);

// A token that may only look up cannot heal. An older shard says so only by refusing.
absl::Status IfAllowed(const Session& session, absl::FunctionRef<absl::Status()> heal) {
  const absl::Status healed = session.only_reads() ? absl::OkStatus() : heal();
  return absl::IsPermissionDenied(healed) ? absl::OkStatus() : healed;
}

}  // namespace

absl::Status CheckNoHalfStep(const Replies<v1::PauseResponse>& paused, const char* undone) {
  for (const auto& reply : paused) {
    if (reply->history_digest() == paused[0]->history_digest()) continue;
    return absl::DataLossError(absl::StrCat(
        "the shards hold half a step, which a trainer left as it died or has not completed within "
        "its timeout, so ",
        undone, "; restore a checkpoint, or run `embedshard heal --accept_half_step`"));
  }
  return absl::OkStatus();
}

v1::PauseRequest Lease::NewRequest() const {
  auto request = session_.NewRequest<v1::PauseRequest>();
  request.set_lease(id_);
  request.set_for_resize(purpose_ == Purpose::kResize);
  request.set_for_export(purpose_ == Purpose::kExport);
  return request;
}

std::vector<v1::CheckpointInfo> Lease::Release() {
  if (std::exchange(released_, true)) return {};
  v1::ResumeRequest request;
  request.set_lease(id_);
  request.set_committed(committed_);
  const std::function<bool()> never;
  CallOptions options = session_.OptionsFor("Checkpoints/Resume");
  options.retry_timeout =
      std::min<std::chrono::milliseconds>(options.retry_timeout, std::chrono::seconds(1));
  options.interrupted = &never;
  const auto replies = session_.transport().Ask<v1::ResumeResponse>(
      options, Requests(session_.shard_count(), &request));
  if (!replies[0].ok()) return {};
  return {replies[0]->damaged().begin(), replies[0]->damaged().end()};
}

absl::StatusOr<bool> Lease::AwaitOtherLease() {
  const Clock::time_point start = Clock::now();
  bool said = false;
  for (bool waited = false; !interrupted_(); waited = true) {
    const std::vector<ShardStatus> shards =
        AskShards(session_.transport(), session_.options().timeout, {});
    const auto cancelled = [](const auto& shard) { return absl::IsCancelled(shard.info.status()); };
    if (std::ranges::all_of(shards, cancelled)) break;
    if (!AnyIsPaused(shards)) return waited;
    if (Clock::now() - start >= kWorthSaying && !std::exchange(said, true)) {
      Notice(
          "waiting for another client's save, restore, export or resize; if that client has died, "
          "its lease ends within 15 s");
    }
    std::this_thread::sleep_for(kRecheck);
  }
  return Interrupted();
}

absl::StatusOr<Replies<v1::PauseResponse>> Lease::Take() {
  const v1::PauseRequest request = NewRequest();
  ES_RETURN_IF_ERROR(AwaitOtherLease().status());
  while (true) {
    absl::Status taken =
        session_.CallOne<v1::PauseResponse>(0, "Checkpoints/Pause", request).status();
    if (taken.ok()) return Pause(request, Clock::time_point::max());
    if (!absl::IsUnavailable(taken)) return taken;
    ES_ASSIGN_OR_RETURN(const bool lost_a_race, AwaitOtherLease());
    if (!lost_a_race) return taken;
  }
}

absl::StatusOr<Replies<v1::PauseResponse>> Lease::CatchUp(Replies<v1::PauseResponse> paused,
                                                          std::chrono::milliseconds patience) {
  Positions furthest;
  for (int round = 0; Advance(paused, furthest); ++round) {
    if (round == kAttempts) return absl::AbortedError("the shards did not stay paused");
    v1::PauseRequest request = NewRequest();
    Encode(furthest, *request.mutable_catch_up());
    ES_RETURN_IF_ERROR(Pause(request, Clock::now() + patience).status());
    request.clear_catch_up();
    ES_ASSIGN_OR_RETURN(paused, Pause(request, Clock::time_point::max()));
  }
  return paused;
}

absl::Status Lease::TakeAtOneStep(const char* undone) {
  ES_RETURN_IF_ERROR(IfAllowed(session_, [&] { return Heal(session_); }));
  ES_ASSIGN_OR_RETURN(Replies<v1::PauseResponse> paused, Take());
  ES_ASSIGN_OR_RETURN(paused, CatchUp(std::move(paused)));
  for (int shard = 0; shard < session_.shard_count(); ++shard) {
    if (paused[shard]->behind().empty()) continue;
    return absl::DeadlineExceededError(absl::StrCat(
        session_.transport().label(shard), " still lacks ", paused[shard]->behind(),
        " that other shards have, so ", undone, "; try again, or run `embedshard heal`"));
  }
  return CheckNoHalfStep(paused, undone);
}

absl::StatusOr<Replies<v1::PauseResponse>> Lease::Pause(const v1::PauseRequest& request,
                                                        Clock::time_point until) {
  while (!interrupted_()) {
    auto replies = session_.Broadcast<v1::PauseResponse>("Checkpoints/Pause", request);
    ES_RETURN_IF_ERROR(FirstError(replies));
    const auto done = [](const auto& reply) { return reply->done(); };
    if (std::ranges::all_of(replies, done) || Clock::now() >= until) return replies;
    if (request.catch_up().empty()) continue;
    ES_RETURN_IF_ERROR(IfAllowed(session_, [&] { return HealUnderLease(session_); }));
  }
  return Interrupted();
}

}  // namespace embedshard::client
