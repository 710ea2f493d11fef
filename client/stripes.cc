#include "client/stripes.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "client/channels.h"
#include "client/interruption.h"
#include "embedshard/v1/shard.pb.h"
#include "kernels/status_macros.h"
#include "proto/shortage.h"
#include "proto/slices.h"

namespace embedshard::client {
namespace {

// Smaller stripes cost more in calls than they gain in threads, and larger ones leave the caches.
constexpr int64_t kSmallestStripe = int64_t{256} << 10;
constexpr int64_t kLargestStripe = int64_t{1} << 20;
// Calls under way on each connection, so that it never waits for an answer.
constexpr size_t kWindow = 2;

struct Stripe {
  StripedPayload* of;
  int64_t offset;
  int64_t size;
};

// Payloads take turns, so that every shard's link is busy.
std::vector<Stripe> Cut(std::span<StripedPayload> payloads, int lanes) {
  int64_t total = 0;
  int64_t largest = 0;
  for (const StripedPayload& striped : payloads) {
    total += striped.payload.size;
    largest = std::max(largest, striped.payload.size);
  }
  const int64_t size =
      std::clamp(kernels::Padded(total / lanes + 1), kSmallestStripe, kLargestStripe);
  std::vector<Stripe> stripes;
  for (int64_t offset = 0; offset < largest; offset += size) {
    for (StripedPayload& striped : payloads) {
      const int64_t left = striped.payload.size - offset;
      if (left > 0) stripes.push_back({&striped, offset, std::min(size, left)});
    }
  }
  return stripes;
}

// A helper may start only after all is done, and then touches nothing but this.
class Crew {
 public:
  Crew(const Striping& striping, std::vector<Stripe> stripes)
      : striping_(striping),
        stripes_(std::move(stripes)),
        lanes_(std::min<size_t>(striping.lanes, stripes_.size())) {}

  size_t lanes() const { return lanes_; }

  void Help(int lane) {
    std::unique_lock lock(mutex_);
    if (closed_) return;
    ++helping_;
    lock.unlock();
    Work(lane);
    lock.lock();
    if (--helping_ == 0) finished_.notify_all();
  }

  void Lead() {
    Work(0);
    std::unique_lock lock(mutex_);
    closed_ = true;
    while (!finished_.wait_for(lock, kInterruptionInterval, [&] { return helping_ == 0; })) {
      lock.unlock();
      if (striping_.interrupted()) cancelled_ = true;
      lock.lock();
    }
  }

 private:
  struct Flight {
    Stripe stripe;
    RawCall call;
  };

  // A helper that has yet to wake keeps its first stripe from the others' windows, but not from a
  // lane that has nothing else to do.
  std::optional<Stripe> Take(bool idle) {
    const std::lock_guard lock(mutex_);
    for (; next_ < stripes_.size(); ++next_) {
      if (!idle && stripes_.size() - next_ < lanes_ - std::min(started_, lanes_) + 1) break;
      absl::Status& status = stripes_[next_].of->status;
      if (cancelled_) status.Update(Interrupted());
      if (status.ok()) return stripes_[next_++];
    }
    return std::nullopt;
  }

  void Note(const Stripe& stripe, const absl::Status& status) {
    const std::lock_guard lock(mutex_);
    stripe.of->status.Update(status);
  }

  absl::Status Start(int lane, Flight& flight, ReplyQueue& queue) const {
    const auto& [of, offset, size] = flight.stripe;
    if (!striping_.upload) {
      v1::DownloadRequest request;
      request.set_transfer(of->transfer);
      request.set_offset(offset);
      request.set_size(size);
      of->shard->Start(lane, "/embedshard.v1.Shard/Download",
                       wire::ToBuffer(request.SerializeAsString()), striping_.timeout, flight.call,
                       queue, &flight);
      return absl::OkStatus();
    }
    v1::UploadRequest request;
    request.set_transfer(of->transfer);
    request.set_size(of->payload.size);
    request.set_offset(offset);
    request.set_writer(striping_.writer);
    ES_ASSIGN_OR_RETURN(wire::HostBytes bytes, striping_.pools.Read(of->payload, offset, size));
    of->shard->Start(lane, "/embedshard.v1.Shard/Upload",
                     wire::ToBuffer(request.SerializeAsString(), std::move(bytes)),
                     striping_.timeout, flight.call, queue, &flight);
    return absl::OkStatus();
  }

  absl::Status Land(const Flight& flight) const {
    ES_RETURN_IF_ERROR(FromGrpc(flight.call.status));
    if (striping_.upload) return absl::OkStatus();
    const wire::Pieces pieces(flight.call.reply);
    const absl::StatusOr<wire::Frame> frame = wire::SplitFrame(pieces.views());
    if (!frame.ok() || wire::TotalBytes(frame->payload) != flight.stripe.size) {
      return absl::InternalError("it sent a stripe of the wrong size");
    }
    return striping_.pools.Write(flight.stripe.of->payload, flight.stripe.offset, frame->payload);
  }

  void Work(int lane) {
    {
      const std::lock_guard lock(mutex_);
      ++started_;
    }
    ReplyQueue queue;
    std::list<Flight> flights;
    while (true) {
      while (flights.size() < kWindow) {
        const std::optional<Stripe> stripe = Take(flights.empty());
        if (!stripe) break;
        Flight& flight = flights.emplace_back();
        flight.stripe = *stripe;
        if (const absl::Status started = Start(lane, flight, queue); !started.ok()) {
          Note(*stripe, RetryIfShort(started, striping_.writer));
          flights.pop_back();
        }
      }
      if (flights.empty()) return;
      if (const auto* const landed = static_cast<Flight*>(queue.Next(kInterruptionInterval))) {
        Note(landed->stripe, Land(*landed));
        flights.remove_if([&](const Flight& flight) { return &flight == landed; });
      }
      if (lane == 0 && striping_.interrupted()) cancelled_ = true;
      for (Flight& flight : flights) {
        if (cancelled_) flight.call.context.TryCancel();
      }
    }
  }

  const Striping& striping_;
  const std::vector<Stripe> stripes_;
  const size_t lanes_;
  std::atomic<bool> cancelled_ = false;
  std::mutex mutex_;
  std::condition_variable finished_;
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t started_ ABSL_GUARDED_BY(mutex_) = 0;
  int helping_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

void MoveStripes(const Striping& striping, std::span<StripedPayload> payloads) {
  const auto crew = std::make_shared<Crew>(striping, Cut(payloads, striping.lanes));
  for (size_t lane = 1; lane < crew->lanes(); ++lane) {
    striping.helpers.Post([crew, lane] { crew->Help(static_cast<int>(lane)); });
  }
  crew->Lead();
}

}  // namespace embedshard::client
