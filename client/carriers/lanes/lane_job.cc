#include "client/carriers/lanes/lane_job.h"

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "wire/shortage.h"

namespace embedshard::client {

LaneCall::LaneCall(Request request, std::shared_ptr<LanePool> pool,
                   std::vector<LanePool::Lease> lanes)
    : request_(std::move(request)),
      pool_(std::move(pool)),
      running_(static_cast<int>(lanes.size())),
      lanes_(std::move(lanes)) {}

void LaneCall::Abort(const absl::Status& failure) {
  const MutexLock lock(mutex_);
  if (running_ == 0) return;
  failure_.Update(failure);
  for (const LanePool::Lease& lane : lanes_) {
    if (lane != nullptr) lane->socket.Cut();
  }
}

absl::Status LaneCall::status() const {
  const MutexLock lock(mutex_);
  return refusal_.ok() ? failure_ : refusal_;
}

void LaneCall::End(int place, const absl::Status& outcome, const absl::Status& refusal) {
  MutexLock lock(mutex_);
  LanePool::Lease lane = std::move(lanes_[place]);
  const bool reusable = outcome.ok() && failure_.ok();
  refusal_.Update(refusal);
  lock.unlock();
  if (reusable) pool_->Return(std::move(lane));
  // A frame whose token was unknown has not joined the call, whose other lanes would wait for it.
  if (!outcome.ok() || absl::IsUnauthenticated(refusal)) Abort(outcome.ok() ? refusal : outcome);
  --running_;
}

LaneJob::LaneJob(std::shared_ptr<LaneCall> call, int place)
    : call_(std::move(call)), place_(place) {
  const MutexLock lock(call_->mutex_);
  socket_ = &call_->lanes_[place]->socket;
}

int64_t LaneJob::bytes() const {
  const v1::LaneRequest& head = call_->request_.head;
  const wire::Share share =
      wire::ShareOf(std::max(head.payload_size(), head.reply_size()), place_, head.lanes());
  return share.end - share.next;
}

void LaneJob::Advance(wire::Linger linger) {
  const int64_t before = socket_->progress();
  absl::StatusOr<bool> more = true;
  while (more.ok() && *more && !ended()) more = Step(linger);
  if (ended() || !more.ok()) return End(more.status());
  if (socket_->progress() != before) moved_ = Clock::now();
}

void LaneJob::CheckSilence() {
  if (Clock::now() - moved_ < call_->request_.longest_silence) return;
  End(absl::UnavailableError("the shard has been silent for longer than keepalive allows"));
}

void LaneJob::End(const absl::Status& outcome) {
  stage_ = Stage::kEnded;
  const auto code = static_cast<absl::StatusCode>(outcome.ok() ? head_.code() : 0);
  const absl::Status refusal(code, message_);
  if (place_ == 0) call_->reply_ = std::move(message_);
  const std::shared_ptr<LaneCall> call = std::move(call_);
  call->End(place_, RetryIfShort(outcome), refusal);
}

absl::Status LaneJob::QueueFrame() {
  const LaneCall::Request& request = call_->request_;
  share_ = wire::ShareOf(request.payload.size, place_, request.head.lanes());
  if (place_ == 0) return wire::QueueHead(request.head, request.message, *socket_);
  v1::LaneRequest head = request.head;
  head.set_place(place_);
  head.clear_path();
  head.clear_message_size();
  return wire::QueueHead(head, "", *socket_);
}

absl::StatusOr<bool> LaneJob::ReadHead() {
  do {
    ES_ASSIGN_OR_RETURN(const bool whole, heads_.Read(*socket_, head_));
    if (!whole) return false;
  } while (head_.heartbeat());
  const v1::LaneRequest& asked = call_->request_.head;
  if (head_.payload_size() != 0 && head_.payload_size() != asked.reply_size()) {
    return wire::BadFrame();
  }
  share_ = wire::ShareOf(head_.payload_size(), place_, asked.lanes());
  if (place_ == 0) {
    call_->answered_ = Clock::now();
    call_->has_payload_ = head_.payload_size() != 0;
  }
  return true;
}

absl::StatusOr<bool> LaneJob::Step(wire::Linger linger) {
  const LaneCall::Request& request = call_->request_;
  absl::StatusOr<bool> done = true;
  if (stage_ == Stage::kNew) {
    ES_RETURN_IF_ERROR(QueueFrame());
  } else if (stage_ == Stage::kSending) {
    const bool had_bytes = place_ == 0 || !share_.empty();
    done = wire::SendShare(request.payload, *request.pools, share_, *socket_, linger);
    if (had_bytes) call_->sent_ = Clock::now();
  } else if (stage_ == Stage::kHead) {
    done = ReadHead();
  } else if (stage_ == Stage::kMessage) {
    done = socket_->ReadUpTo(head_.message_size(), message_);
  } else {
    done = wire::ReceiveShare(*socket_, share_, request.reply_room, *request.pools, linger);
  }
  if (done.ok() && *done) stage_ = static_cast<Stage>(static_cast<int>(stage_) + 1);
  return done;
}

}  // namespace embedshard::client
