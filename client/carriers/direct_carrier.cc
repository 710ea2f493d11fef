#include "client/carriers/direct_carrier.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <list>

#include "base/mutex.h"
#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "client/carriers/frames.h"
#include "client/carriers/interruption.h"
#include "wire/frame.h"
#include "wire/shortage.h"

namespace embedshard::client {
namespace {

// Wakes a flight, which its calls may outlast.
struct Bell {
  Mutex mutex;
  std::condition_variable rung;
};

// What the shard has done with a call. The bell's mutex guards all but `given_up`.
struct Progress {
  bool answered = false;
  absl::Status status;
  std::string message;
  wire::HostBytes payload;
  int lent = 0;  // Blocks of the caller's memory that the shard has.
  std::atomic<bool> given_up = false;
};

}  // namespace

class DirectCarrier::Flight final : public wire::Flight {
 public:
  Flight(DirectCarrier& carrier, const wire::RoundTrip& round_trip, wire::Traffic& traffic)
      : carrier_(carrier),
        round_trip_(round_trip),
        traffic_(traffic),
        hands_over_(carrier.AllOn(*round_trip.pools)) {}

  void Start(std::span<wire::Attempt* const> attempts) override {
    const Stopwatch calling(traffic_.call_seconds);
    for (wire::Attempt* attempt : attempts) {
      const Call& call = calls_.emplace_back(attempt, Clock::now(), std::make_shared<Progress>());
      absl::StatusOr<wire::LocalCall> local = Prepare(call);
      if (local.ok()) {
        carrier_.doors_[attempt->endpoint]->Enter(*std::move(local));
      } else {
        calls_.pop_back();
        attempt->status = RetryIfShort(local.status(), round_trip_.writer);
        unsent_.push_back(attempt);
      }
    }
  }

  wire::Attempt* Await(std::chrono::nanoseconds patience) override {
    if (!unsent_.empty()) {
      wire::Attempt* const attempt = unsent_.back();
      unsent_.pop_back();
      return attempt;
    }
    const Stopwatch calling(traffic_.call_seconds);
    auto call = calls_.end();
    MutexLock lock(bell_->mutex);
    if (!bell_->rung.wait_for(lock, patience, [&] {
          call = std::ranges::find_if(calls_, [&](const Call& one) { return MayEnd(one); });
          return call != calls_.end();
        })) {
      return nullptr;
    }
    const bool answered = call->progress->answered;
    lock.unlock();
    wire::Attempt& attempt = *call->attempt;
    call->progress->given_up = true;
    if (answered) {
      Conclude(attempt, Receive(*call->progress, attempt));
    } else {
      Conclude(attempt,
               cancelled_ ? Interrupted() : absl::DeadlineExceededError("Deadline Exceeded"));
    }
    calls_.erase(call);
    return &attempt;
  }

  void Cancel() override { cancelled_ = true; }

 private:
  struct Call {
    wire::Attempt* attempt;
    Clock::time_point started;
    std::shared_ptr<Progress> progress;
  };

  bool MayEnd(const Call& call) const {
    if (call.progress->answered) return true;
    const auto age = std::chrono::floor<std::chrono::milliseconds>(Clock::now() - call.started);
    return call.progress->lent == 0 && (cancelled_ || age >= round_trip_.timeout);
  }

  // The same payload, under a loan whose end is noted.
  wire::Payload Lend(wire::Payload payload, const std::shared_ptr<Progress>& progress) {
    const MutexLock lock(bell_->mutex);
    ++progress->lent;
    const kernels::Block* const block = payload.block.get();
    payload.block = {block, [kept = payload.block, progress, bell = bell_](const kernels::Block*) {
                       const MutexLock returning(bell->mutex);
                       --progress->lent;
                       bell->rung.notify_one();
                     }};
    return payload;
  }

  absl::StatusOr<wire::LocalCall> Prepare(const Call& call) {
    wire::Attempt& attempt = *call.attempt;
    const wire::Shortcut& shortcut = attempt.shortcut;
    const bool has_room = hands_over_ && shortcut.reply_room.block != nullptr;
    ES_ASSIGN_OR_RETURN(
        attempt.reply_payload,
        has_room ? shortcut.reply_room
                 : carrier_.NewPayload(attempt.endpoint, *round_trip_.pools, attempt.reply_bytes));
    wire::LocalCall local{
        .path = round_trip_.path,
        .authorization = carrier_.authorization_(),
        .message = FrameOf(attempt, round_trip_),
        .cancelled = [progress = call.progress] { return progress->given_up.load(); },
        .finish =
            [progress = call.progress, bell = bell_](const absl::Status& status,
                                                     std::string message, wire::HostBytes payload) {
              const MutexLock lock(bell->mutex);
              progress->answered = true;
              progress->status = status;
              progress->message = std::move(message);
              progress->payload = std::move(payload);
              bell->rung.notify_one();
            }};
    traffic_.shared_bytes += attempt.payload.size + attempt.reply_bytes;
    if (hands_over_) {
      local.handover = {
          shortcut.payload_is_lent ? Lend(attempt.payload, call.progress) : attempt.payload,
          has_room ? Lend(attempt.reply_payload, call.progress) : attempt.reply_payload,
          shortcut.summaries, shortcut.id_limits,
          has_room || shortcut.payload_is_lent ? shortcut.stream : std::nullopt};
    } else if (attempt.payload.size > 0) {
      ES_ASSIGN_OR_RETURN(local.payload,
                          round_trip_.pools->Read(attempt.payload, 0, attempt.payload.size));
      wire::AppendPayloadHeader(attempt.payload.size, local.message);
    }
    return local;
  }

  absl::Status Receive(Progress& progress, wire::Attempt& attempt) const {
    ES_RETURN_IF_ERROR(progress.status);
    const wire::HostBytes payload = std::move(progress.payload);
    if (payload.bytes.empty()) {
      return ReadReply({{std::string_view(progress.message)}}, hands_over_, round_trip_, attempt);
    }
    wire::AppendPayloadHeader(std::ssize(payload.bytes), progress.message);
    const std::array<std::string_view, 2> pieces = {progress.message, payload.bytes};
    return ReadReply(pieces, false, round_trip_, attempt);
  }

  DirectCarrier& carrier_;
  const wire::RoundTrip& round_trip_;
  wire::Traffic& traffic_;
  const bool hands_over_;
  const std::shared_ptr<Bell> bell_ = std::make_shared<Bell>();
  std::list<Call> calls_;
  std::vector<wire::Attempt*> unsent_;
  bool cancelled_ = false;
};

bool DirectCarrier::AllOpen() const {
  return std::ranges::all_of(doors_, [](const auto& door) { return door && door->open(); });
}

bool DirectCarrier::AllOn(wire::Pools& pools) const {
  return std::ranges::all_of(
      doors_, [&](const auto& door) { return door && door->device() == pools.backend().device(); });
}

absl::StatusOr<wire::Payload> DirectCarrier::NewPayload(int endpoint, wire::Pools& pools,
                                                        int64_t size) {
  if (!AllOpen()) return other_.NewPayload(endpoint, pools, size);
  if (size == 0 || !AllOn(pools)) return pools.NewPayload(size);
  ES_ASSIGN_OR_RETURN(kernels::Loan block, pools.device().Borrow(size));
  return wire::Payload{std::move(block), size};
}

std::unique_ptr<wire::Flight> DirectCarrier::Begin(const wire::RoundTrip& round_trip,
                                                   wire::Traffic& traffic) {
  // No other carrier would keep the rule for memory that is lent.
  if (round_trip.pools == nullptr || !(round_trip.lends || AllOpen())) {
    return other_.Begin(round_trip, traffic);
  }
  return std::make_unique<Flight>(*this, round_trip, traffic);
}

}  // namespace embedshard::client
