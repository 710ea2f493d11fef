// The members of ChangeLog that carry entries to one follower, a request at a time.
#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "server/replication/log.h"
#include "wire/carrier.h"

namespace embedshard::server {
namespace {

constexpr size_t kMostEntriesInARequest = 64;
constexpr std::chrono::milliseconds kLongestBackoff(100);
// A copy that answers gossip, and takes nothing for so long, is stuck.
constexpr std::chrono::seconds kStuck(15);
// On top of that, for a large payload on a slow link.
constexpr int64_t kLeastBytesPerSecond = int64_t{10} << 20;

bool IsOwn(const Entry& entry) {
  return entry.message.number() == 0 || entry.message.has_begin_copy();
}

}  // namespace

absl::StatusOr<int64_t> ChangeLog::Deliver(const Target& target, const v1::AppendRequest& request,
                                           const wire::Payload& payload,
                                           const std::stop_token& stop) {
  if (target.link == nullptr) return absl::NotFoundError("it is not in --peers");
  const auto patience = kStuck + std::chrono::seconds(payload.size / kLeastBytesPerSecond);
  const auto interrupted = [&] { return stop.stop_requested() || target.down(); };
  Clock::time_point give_up = Clock::now() + patience;
  std::chrono::milliseconds backoff(1);
  while (true) {
    v1::AppendResponse reply;
    absl::Status status = target.link->Call({"/embedshard.v1.Replicas/Append", request, reply,
                                             patience, interrupted, &shard_.pools(), payload});
    if (status.ok()) return reply.last();
    // One that is down is not given up here: without the arbiter, only its return lets steps go on.
    if (target.down()) give_up = Clock::now() + patience;
    if (!wire::IsTransient(status) || stop.stop_requested() || Clock::now() >= give_up)
      return status;
    MutexLock lock(mutex_);
    to_send_.wait_for(lock, stop, backoff, [] { return false; });
    backoff = std::min(2 * backoff, kLongestBackoff);
  }
}

void ChangeLog::Send(Follower& follower, int64_t term, const std::stop_token& stop) {
  const Target& target = follower.target;
  Progress& progress = follower.progress;
  MutexLock lock(mutex_);
  const auto due = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !follower.queue.empty() || (progress.required && follower.confirmed < wanted_);
  };
  for (int64_t sequence = 1; to_send_.wait(lock, stop, due) && !stop.stop_requested(); ++sequence) {
    std::vector<SharedEntry> batch;
    for (const SharedEntry& entry : follower.queue) {
      if (batch.size() == kMostEntriesInARequest || (!batch.empty() && entry->payload.size > 0))
        break;
      batch.push_back(entry);
    }
    const int64_t send = ++sends_;
    v1::AppendRequest request;
    request.set_safe(tail_.safe);
    lock.unlock();

    const bool begins = sequence == 1 && target.replaces != 0;
    request.set_term(term);
    request.set_to(begins ? target.replaces : target.incarnation);
    if (begins) request.set_become(target.incarnation);
    request.set_sequence(sequence);
    for (const SharedEntry& entry : batch) *request.add_entries() = entry->message;
    const absl::StatusOr<int64_t> held =
        Deliver(target, request, batch.empty() ? wire::Payload() : batch[0]->payload, stop);

    lock.lock();
    for (const SharedEntry& entry : batch) {
      (IsOwn(*entry) ? progress.own_weight : follower.weight) -= WeightOf(*entry);
      follower.queue.pop_front();
    }
    taken_.notify_all();
    if (!held.ok()) {
      progress.failure = held.status();
      follower.queue.clear();
      follower.weight = 0;
      return on_news_();
    }
    progress.held = *held;
    follower.confirmed = send;
    if (!std::exchange(progress.reached, true)) on_news_();
    Release();
  }
}

}  // namespace embedshard::server
