#include "client/transport/stripes.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "base/mutex.h"
#include "base/status_macros.h"
#include "client/transport/channels.h"
#include "client/transport/interruption.h"
#include "embedshard/v1/shard.pb.h"
#include "wire/shortage.h"
#include "wire/slices.h"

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
std::vector<Stripe> Cut(std::span<StripedPayload> payloads, int connections) {
  int64_t total = 0;
  int64_t largest = 0;
  for (const StripedPayload& striped : payloads) {
    total += striped.payload.size;
    largest = std::max(largest, striped.payload.size);
  }
  const int64_t size =
      std::clamp(kernels::Padded(total / connections + 1), kSmallestStripe, kLargestStripe);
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
class StripeMover {
 public:
  StripeMover(const Striping& striping, std::vector<Stripe> stripes)
      : striping_(striping),
        stripes_(std::move(stripes)),
        connections_(std::min<size_t>(striping.connections, stripes_.size())) {}

  size_t connections() const { return connections_; }

  void Help(int connection) {
    MutexLock lock(mutex_);
    if (closed_) return;
    ++helping_;
    lock.unlock();
    Work(connection);
    lock.lock();
    if (--helping_ == 0) finished_.notify_all();
  }

  void Lead() {
    Work(0);
    MutexLock lock(mutex_);
    closed_ = true;
    const auto alone = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return helping_ == 0; };
    while (!finished_.wait_for(lock, kInterruptionInterval, alone)) {
      lock.unlock();
      if (striping_.interrupted()) cancelled_ = true;
      lock.lock();
    }
  }

 private:
  struct StripeCall {
    Stripe stripe;
    RawCall raw;
  };

  // A helper that has yet to wake keeps its first stripe from the others' windows, but not from a
  // connection that has nothing else to do.
  std::optional<Stripe> Take(bool idle) {
    const MutexLock lock(mutex_);
    for (; next_ < stripes_.size(); ++next_) {
      if (!idle && stripes_.size() - next_ < connections_ - std::min(started_, connections_) + 1)
        break;
      absl::Status& status = stripes_[next_].of->status;
      if (cancelled_) status.Update(Interrupted());
      if (status.ok()) return stripes_[next_++];
    }
    return std::nullopt;
  }

  void Note(const Stripe& stripe, const absl::Status& status) {
    const MutexLock lock(mutex_);
    stripe.of->status.Update(status);
  }

  absl::Status Start(int connection, StripeCall& call, ReplyQueue& queue) const {
    const auto& [of, offset, size] = call.stripe;
    if (!striping_.upload) {
      v1::DownloadRequest request;
      request.set_transfer(of->transfer);
      request.set_offset(offset);
      request.set_size(size);
      of->shard->Start(connection, "/embedshard.v1.Shard/Download",
                       wire::ToBuffer(request.SerializeAsString()), striping_.timeout, call.raw,
                       queue, &call);
      return absl::OkStatus();
    }
    v1::UploadRequest request;
    request.set_transfer(of->transfer);
    request.set_size(of->payload.size);
    request.set_offset(offset);
    request.set_writer(striping_.writer);
    ES_ASSIGN_OR_RETURN(wire::HostBytes bytes, striping_.pools.Read(of->payload, offset, size));
    of->shard->Start(connection, "/embedshard.v1.Shard/Upload",
                     wire::ToBuffer(request.SerializeAsString(), std::move(bytes)),
                     striping_.timeout, call.raw, queue, &call);
    return absl::OkStatus();
  }

  absl::Status Land(const StripeCall& call) const {
    ES_RETURN_IF_ERROR(FromGrpc(call.raw.status));
    if (striping_.upload) return absl::OkStatus();
    const wire::Pieces pieces(call.raw.reply);
    const absl::StatusOr<wire::Frame> frame = wire::SplitFrame(pieces.views());
    if (!frame.ok() || wire::TotalBytes(frame->payload) != call.stripe.size) {
      return absl::InternalError("it sent a stripe of the wrong size");
    }
    return striping_.pools.Write(call.stripe.of->payload, call.stripe.offset, frame->payload);
  }

  void Work(int connection) {
    {
      const MutexLock lock(mutex_);
      ++started_;
    }
    ReplyQueue queue;
    std::list<StripeCall> calls;
    while (true) {
      while (calls.size() < kWindow) {
        const std::optional<Stripe> stripe = Take(calls.empty());
        if (!stripe) break;
        StripeCall& call = calls.emplace_back();
        call.stripe = *stripe;
        if (const absl::Status started = Start(connection, call, queue); !started.ok()) {
          Note(*stripe, RetryIfShort(started, striping_.writer));
          calls.pop_back();
        }
      }
      if (calls.empty()) return;
      if (const auto* const landed = static_cast<StripeCall*>(queue.Next(kInterruptionInterval))) {
        Note(landed->stripe, Land(*landed));
        calls.remove_if([&](const StripeCall& call) { return &call == landed; });
      }
      if (connection == 0 && striping_.interrupted()) cancelled_ = true;
      for (StripeCall& call : calls) {
        if (cancelled_) call.raw.context.TryCancel();
      }
    }
  }

  const Striping& striping_;
  const std::vector<Stripe> stripes_;
  const size_t connections_;
  std::atomic<bool> cancelled_ = false;
  Mutex mutex_;
  std::condition_variable finished_;
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t started_ ABSL_GUARDED_BY(mutex_) = 0;
  int helping_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

void MoveStripes(const Striping& striping, std::span<StripedPayload> payloads) {
  const auto mover = std::make_shared<StripeMover>(striping, Cut(payloads, striping.connections));
  for (size_t connection = 1; connection < mover->connections(); ++connection) {
    striping.helpers.Post([mover, connection] { mover->Help(static_cast<int>(connection)); });
  }
  mover->Lead();
}

}  // namespace embedshard::client
