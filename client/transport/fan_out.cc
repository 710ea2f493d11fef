// Transport::Exchange: one call to each of some shards, each tried until it ends.
#include <algorithm>
#include <limits>
#include <optional>
#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/random_name.h"
#include "base/stopwatch.h"
#include "client/carriers/direct_carrier.h"
#include "client/carriers/interruption.h"
#include "client/transport/fork.h"
#include "client/transport/primaries.h"
#include "client/transport/transport.h"
#include "wire/carrier.h"

namespace embedshard::client {
namespace {

constexpr std::chrono::milliseconds kFirstBackoff(4);
constexpr std::chrono::milliseconds kLongestBackoff(500);
// A call that has lasted this long was with a live shard, or keepalive would have ended it.
constexpr std::chrono::minutes kLongWait(9);

// While a shard with replicas has not answered, its copies are asked this often which of them
// serves.
constexpr std::chrono::milliseconds kBetweenSearches(500);
// Such a shard is soon back, so its backoff grows only after so many failures.
constexpr int kFailuresPerDoubling = 16;

// A shard that fails or is silent may have left the fleet. Shard 0 is asked about that this often.
constexpr std::chrono::seconds kBetweenLooks(1);

// Shards with more rows to serve answer later than others, but not by this much.
constexpr double kStallSeconds = 1;

// A random time up to the backoff, so that clients which were refused together part ways.
std::chrono::nanoseconds DelayAfter(int failures) {
  const std::chrono::nanoseconds backoff =
      std::min(kFirstBackoff * (1 << std::min(failures, 10)), kLongestBackoff);
  return backoff / 2 + std::chrono::nanoseconds(NewRandomName() % (backoff.count() / 2));
}

}  // namespace

class Transport::FanOut {
 public:
  FanOut(Transport& transport, const CallOptions& options, std::span<ShardCall> calls)
      : transport_(transport),
        options_(options),
        interrupted_(options.interrupted != nullptr ? *options.interrupted
                                                    : transport.interrupted()),
        expected_(transport.expectations()),
        calls_(calls),
        tries_(calls.size()),
        attempts_(calls.size()) {}

  void Run() {
    wire::RoundTrip round_trip{
        .path = options_.path,
        .timeout = options_.timeout,
        .pools = options_.workspace != nullptr ? &options_.workspace->pools() : options_.pools,
        .writer = options_.writer,
        .interrupted = std::ref(interrupted_),
        .space = transport_.options_.space};
    for (size_t shard = 0; shard < calls_.size(); ++shard) {
      if (calls_[shard].request == nullptr) continue;
      tries_[shard].state = State::kDue;
      round_trip.request_bytes += calls_[shard].payload.size;
      round_trip.reply_bytes += calls_[shard].reply_bytes;
      const wire::Shortcut& shortcut = calls_[shard].shortcut;
      round_trip.lends |= shortcut.payload_is_lent || shortcut.reply_room.block != nullptr;
    }
    wire::Traffic traffic;
    std::unique_ptr<wire::Flight> flight = transport_.carrier_->Begin(round_trip, traffic);
    while (std::ranges::count(tries_, State::kDone, &Tries::state) < std::ssize(tries_)) {
      StartDue(*flight);
      if (const wire::Attempt* const ended = flight->Await(Patience())) {
        Note(static_cast<int>(ended - attempts_.data()));
      }
      if (interrupted_() || HasBeenResized()) {
        Cancel(*flight);
      } else if (AnyHasMoved()) {
        Recall(*flight);
        flight = transport_.carrier_->Begin(round_trip, traffic);
      }
    }
    if (options_.workspace != nullptr) Count(traffic);
  }

 private:
  enum class State : uint8_t { kDue, kUnderWay, kDone };

  // How one shard's call has gone so far.
  struct Tries {
    State state = State::kDone;
    Clock::time_point due;
    Clock::time_point started;
    Clock::time_point searched;
    int failures = 0;
    std::optional<Clock::time_point> give_up;
    std::optional<double> seconds;  // Of all attempts, once it has ended.
  };

  int PrimaryOf(int shard) const { return transport_.primaries().Of(transport_.endpoints(shard)); }

  // For a call that has failed. A shard's refusal of an earlier layout needs no second opinion.
  void SuspectResize(int shard, const absl::Status& failure) {
    if (transport_.version() == 0 || interrupted_.happened()) return;
    if (absl::IsAborted(failure) && options_.path.starts_with("/embedshard.v1.Shard/")) {
      transport_.MarkOutdated();
      resized_ = true;
    } else if (absl::IsAborted(failure) ||
               (shard > 0 && (absl::IsDataLoss(failure) || absl::IsFailedPrecondition(failure)))) {
      resized_ = transport_.LookForResize();
    } else if (shard > 0 && wire::IsTransient(failure) && !std::exchange(has_failed_, true)) {
      look_ = {};
    }
  }

  // While shard 0 has a call, it would say so itself.
  bool HasBeenResized() {
    if (resized_ || transport_.version() == 0 || tries_[0].state != State::kDone ||
        Clock::now() < look_) {
      return resized_;
    }
    const auto over = [&](size_t shard) {
      return tries_[shard].state == State::kDone && (shard == 0 || calls_[shard].status.ok());
    };
    if (std::ranges::all_of(std::views::iota(size_t{0}, tries_.size()), over)) return false;
    resized_ = transport_.LookForResize();
    look_ = Clock::now() + kBetweenLooks;
    return resized_;
  }

  // True if an attempt waits for a copy that another has taken over from. That one may hang.
  bool AnyHasMoved() {
    std::vector<int> silent;
    std::vector<Endpoints> endpoints;
    for (int shard = 0; shard < std::ssize(tries_); ++shard) {
      if (transport_.copies(shard) == 1 || tries_[shard].state != State::kUnderWay ||
          Clock::now() - tries_[shard].searched < kBetweenSearches) {
        continue;
      }
      silent.push_back(shard);
      endpoints.push_back(transport_.endpoints(shard));
    }
    if (silent.empty()) return false;
    transport_.primaries().Locate(endpoints, /*suspect=*/false);
    for (const int shard : silent) tries_[shard].searched = Clock::now();
    return std::ranges::any_of(
        silent, [&](int shard) { return PrimaryOf(shard) != attempts_[shard].endpoint; });
  }

  // Ends all attempts, as a flight cannot end only some. Those that it cuts short are made again.
  void Recall(wire::Flight& flight) {
    flight.Cancel();
    while (std::ranges::count(tries_, State::kUnderWay, &Tries::state) > 0) {
      if (const wire::Attempt* const ended = flight.Await(kInterruptionInterval)) {
        Note(static_cast<int>(ended - attempts_.data()), /*recalled=*/true);
      }
    }
  }

  // For an attempt that has failed. True if the next is to go to another copy.
  bool FindOtherCopy(int shard) const {
    if (transport_.copies(shard) == 1) return false;
    const Endpoints endpoints = transport_.endpoints(shard);
    if (PrimaryOf(shard) == attempts_[shard].endpoint)
      transport_.primaries().Locate({&endpoints, 1}, /*suspect=*/true);
    return PrimaryOf(shard) != attempts_[shard].endpoint;
  }

  void StartDue(wire::Flight& flight) {
    std::vector<wire::Attempt*> due;
    const Clock::time_point now = Clock::now();
    for (size_t shard = 0; shard < calls_.size(); ++shard) {
      Tries& tries = tries_[shard];
      if (tries.state != State::kDue || now < tries.due) continue;
      tries.state = State::kUnderWay;
      tries.started = tries.searched = now;
      const ShardCall& call = calls_[shard];
      wire::Attempt& attempt =
          attempts_[shard] = {.endpoint = PrimaryOf(static_cast<int>(shard)),
                              .request = call.request,
                              .reply = call.reply,
                              .payload = call.payload,
                              .reply_bytes = call.reply_bytes,
                              .reply_may_be_bare = call.go_without_payload != nullptr,
                              .shortcut = call.shortcut,
                              .epoch = expected_[shard].epoch,
                              .retry = tries.failures > 0};
      attempt.envelope.set_size(call.payload.size);
      attempt.envelope.set_first_run(expected_[shard].lineage.first);
      attempt.envelope.set_last_run(expected_[shard].lineage.last);
      due.push_back(&attempt);
    }
    if (!due.empty()) flight.Start(due);
  }

  std::chrono::nanoseconds Patience() const {
    std::chrono::nanoseconds patience = kInterruptionInterval;
    for (const Tries& tries : tries_) {
      if (tries.state == State::kDue) patience = std::min(patience, tries.due - Clock::now());
    }
    return std::max(patience, patience.zero());
  }

  // For when the shard's attempt has ended.
  void Note(int shard, bool recalled = false) {
    const wire::Attempt& attempt = attempts_[shard];
    ShardCall& call = calls_[shard];
    call.uncertain |= attempt.uncertain;
    call.reply_payload = attempt.reply_payload;
    if (attempt.reply_envelope) NoteReply(shard, *attempt.reply_envelope);
    if (attempt.status.ok()) return Finish(shard, attempt.status);
    if (!resized_) SuspectResize(shard, attempt.status);
    if (absl::IsOutOfRange(attempt.status) && call.if_forgotten) {
      std::exchange(call.if_forgotten, nullptr)(call);
      tries_[shard].state = State::kDue;
    } else if (interrupted_.happened()) {
      Finish(shard, Interrupted());
    } else if (resized_) {
      Finish(shard, Outdated());
    } else if (!wire::IsTransient(attempt.status) || !PlanRetry(shard, attempt.status, recalled)) {
      Finish(shard, attempt.status);
    } else if (call.go_without_payload) {
      call.go_without_payload();
      call.reply_bytes = 0;
    }
  }

  void NoteReply(int shard, const v1::Envelope& envelope) {
    const Expectation& expected = expected_[shard];
    if (options_.workspace != nullptr && envelope.last_run() != expected.lineage.last) {
      transport_.NoteLineage(shard, {expected.epoch, {envelope.first_run(), envelope.last_run()}});
    }
    const auto raise = [](double& slowest, double seconds) {
      slowest = std::max(slowest, seconds);
    };
    raise(statistics_.shard_queue_seconds, envelope.queue_seconds());
    raise(statistics_.shard_check_seconds, envelope.check_seconds());
    raise(statistics_.shard_kernel_seconds, envelope.kernel_seconds());
  }

  // False if it is time to give up.
  bool PlanRetry(int shard, const absl::Status& failure, bool recalled) {
    Tries& tries = tries_[shard];
    const bool at_once = recalled || FindOtherCopy(shard);
    const Clock::time_point now = Clock::now();
    // A shard replaces old connections, even under a part that is waiting for other ranks.
    if (now - tries.started > kLongWait && options_.writer != 0 &&
        !absl::IsDeadlineExceeded(failure)) {
      tries.give_up.reset();
    }
    if (!tries.give_up) tries.give_up = now + options_.retry_timeout;
    if (now >= *tries.give_up && !at_once) {
      // A part waits out a save, and gets back only the time that this has taken from it.
      if (options_.writer == 0) return false;
      const auto pause = transport_.PauseOf(shard, options_.retry_timeout);
      if (!pause) return false;
      tries.give_up = now + std::min(*pause, options_.retry_timeout);
    }
    const int doublings =
        tries.failures++ / (transport_.copies(shard) > 1 ? kFailuresPerDoubling : 1);
    tries.due = at_once ? now : now + DelayAfter(doublings);
    tries.state = State::kDue;
    ++statistics_.retries;
    return true;
  }

  void Finish(int shard, const absl::Status& status) {
    tries_[shard].state = State::kDone;
    tries_[shard].seconds = Seconds(Clock::now() - begun_);
    calls_[shard].status = status;
    if (status.ok() || interrupted_.happened()) return;
    calls_[shard].status = {status.code(),
                            absl::StrCat(transport_.label(shard), ": ", status.message())};
  }

  void Cancel(wire::Flight& flight) {
    flight.Cancel();
    for (int shard = 0; shard < std::ssize(tries_); ++shard) {
      if (tries_[shard].state != State::kDue) continue;
      Finish(shard, interrupted_.happened() ? Interrupted() : Outdated());
    }
  }

  void Count(const wire::Traffic& traffic) {
    statistics_.sent_bytes = traffic.sent_bytes;
    statistics_.received_bytes = traffic.received_bytes;
    statistics_.shared_bytes = traffic.shared_bytes;
    statistics_.upload_seconds = traffic.upload_seconds;
    statistics_.call_seconds = traffic.call_seconds;
    statistics_.download_seconds = traffic.download_seconds;
    Totals& totals = *transport_.totals_;
    const MutexLock lock(totals.mutex);
    totals.statistics += statistics_;
    CountWaits(totals.shards);
  }

  void CountWaits(std::vector<ShardTimes>& shards) const {
    int called = 0;
    double quickest = std::numeric_limits<double>::infinity();
    for (const Tries& tries : tries_) {
      called += tries.seconds ? 1 : 0;
      quickest = std::min(quickest, tries.seconds.value_or(quickest));
    }
    // A part may have waited for other ranks, which only another shard's time would show.
    if (called == 1 && options_.writer == 0) quickest = 0;
    shards.resize(std::max(shards.size(), tries_.size()));
    for (size_t shard = 0; shard < tries_.size(); ++shard) {
      const std::optional<double> seconds = tries_[shard].seconds;
      if (!seconds) continue;
      ++shards[shard].calls;
      shards[shard].wait_seconds += *seconds;
      if (*seconds - quickest > kStallSeconds) shards[shard].stall_seconds += *seconds - quickest;
    }
  }

  Transport& transport_;
  const CallOptions& options_;
  Interruption interrupted_;
  // These have one element for each shard.
  const std::vector<Expectation> expected_;
  const std::span<ShardCall> calls_;
  std::vector<Tries> tries_;
  std::vector<wire::Attempt> attempts_;  // The latest.
  Statistics statistics_;
  bool resized_ = false;
  bool has_failed_ = false;
  const Clock::time_point begun_ = Clock::now();
  Clock::time_point look_ = begun_ + kBetweenLooks;  // When shard 0 may next be asked.
};

void Transport::Exchange(const CallOptions& options, std::span<ShardCall> calls) {
  if (const absl::Status usable = CheckNotForked(); !usable.ok()) {
    for (ShardCall& call : calls) call.status = usable;
    return;
  }
  FanOut(*this, options, calls).Run();
}

}  // namespace embedshard::client
