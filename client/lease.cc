#include "client/lease.h"

#include <map>
#include <utility>

namespace embedshard::client {
namespace {

// An update that has reached one shard reaches the rest in far less, unless its trainer has died.
constexpr std::chrono::seconds kCatchUp(10);

using Positions = std::map<std::pair<uint64_t, int>, int64_t>;  // By writer and first rank.

// Returns whether any shard has come further than `furthest` was. Numbers start at 1.
bool Advance(const Replies<v1::PauseResponse>& paused, Positions& furthest) {
  bool advanced = false;
  for (const auto& reply : paused) {
    for (const v1::Position& position : reply->positions()) {
      int64_t& number =
          furthest.try_emplace({position.writer(), position.first_rank()}, 1).first->second;
      advanced |= position.number() > number;
      number = std::max(number, position.number());
    }
  }
  return advanced;
}

}  // namespace

Lease::~Lease() {
  v1::ResumeRequest request;
  request.set_lease(id_);
  request.set_committed(committed_);
  const std::function<bool()> never;
  Trip trip = session_.TripTo("Checkpoints/Resume");
  trip.retry_timeout =
      std::min<std::chrono::milliseconds>(trip.retry_timeout, std::chrono::seconds(1));
  trip.interrupted = &never;
  session_.transport().Ask<v1::ResumeResponse>(trip, Requests(session_.shard_count(), &request));
}

absl::StatusOr<Replies<v1::PauseResponse>> Lease::Take() {
  v1::PauseRequest request;
  request.set_lease(id_);
  ES_RETURN_IF_ERROR(session_.CallOne<v1::PauseResponse>(0, "Checkpoints/Pause", request).status());
  return Pause(request, Clock::time_point::max());
}

absl::StatusOr<Replies<v1::PauseResponse>> Lease::CatchUp(Replies<v1::PauseResponse> paused) {
  Positions furthest;
  for (int round = 0; Advance(paused, furthest); ++round) {
    if (round == kAttempts) return absl::AbortedError("the shards did not stay paused");
    v1::PauseRequest request;
    request.set_lease(id_);
    for (const auto& [group, number] : furthest) {
      v1::Position& position = *request.add_catch_up();
      position.set_writer(group.first);
      position.set_first_rank(group.second);
      position.set_number(number);
    }
    ES_RETURN_IF_ERROR(Pause(request, Clock::now() + kCatchUp).status());
    request.clear_catch_up();
    ES_ASSIGN_OR_RETURN(paused, Pause(request, Clock::time_point::max()));
  }
  return paused;
}

absl::StatusOr<Replies<v1::PauseResponse>> Lease::Pause(const v1::PauseRequest& request,
                                                        Clock::time_point until) {
  while (!interrupted_()) {
    auto replies = session_.Broadcast<v1::PauseResponse>("Checkpoints/Pause", request);
    ES_RETURN_IF_ERROR(FirstError(replies));
    const auto done = [](const auto& reply) { return reply->done(); };
    if (std::ranges::all_of(replies, done) || Clock::now() >= until) return replies;
  }
  return Interrupted();
}

}  // namespace embedshard::client
