// One attempt at a call over lanes, and each lane's part in it.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "client/carriers/lanes/lane_pool.h"
#include "wire/lanes/pump.h"

namespace embedshard::client {

// Any thread may call it.
class LaneCall {
 public:
  // What does not change. `head` is that of the first lane.
  struct Request {
    v1::LaneRequest head;
    std::string message;
    wire::Payload payload;
    wire::Payload reply_room;
    wire::Pools* pools = nullptr;
    std::chrono::milliseconds longest_silence;
  };

  LaneCall(Request request, std::shared_ptr<LanePool> pool, std::vector<LanePool::Lease> lanes);

  // Ends all of its jobs soon, with this failure unless there has been another.
  void Abort(const absl::Status& failure);
  // True once no job uses its memory any more. The rest may then be read.
  bool ended() const { return running_ == 0; }
  absl::Status status() const;
  const std::string& reply() const { return reply_; }
  bool has_payload() const { return has_payload_; }
  // When the request had all been sent, and when the reply began to come.
  Clock::time_point sent() const { return sent_; }
  Clock::time_point answered() const { return answered_; }

 private:
  friend class LaneJob;

  // `outcome` is the lane's own: a shard's refusal leaves it usable.
  void End(int place, const absl::Status& outcome, const absl::Status& refusal);

  const Request request_;
  const std::shared_ptr<LanePool> pool_;
  std::atomic<int> running_;
  std::atomic<Clock::time_point> sent_;
  Clock::time_point answered_;  // These three are the first lane's to set.
  std::string reply_;
  bool has_payload_ = false;
  mutable Mutex mutex_;
  std::vector<LanePool::Lease> lanes_ ABSL_GUARDED_BY(mutex_);  // Null once a job has ended.
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);
};

// Sends one frame and receives its answer. One thread at a time may call it, until it has ended.
class LaneJob {
 public:
  LaneJob(std::shared_ptr<LaneCall> call, int place);

  // The larger of its two shares.
  int64_t bytes() const;
  bool ended() const { return stage_ == Stage::kEnded; }
  wire::LaneSocket& socket() const { return *socket_; }

  // Goes on as far as the socket allows.
  void Advance(wire::Linger linger);
  // For when the socket has stayed unready: ends it if the shard has been silent for too long.
  void CheckSilence();

 private:
  enum class Stage : uint8_t { kNew, kSending, kHead, kMessage, kReceiving, kEnded };

  // False if it must wait.
  absl::StatusOr<bool> Step(wire::Linger linger);
  absl::Status QueueFrame();
  absl::StatusOr<bool> ReadHead();
  void End(const absl::Status& outcome);

  std::shared_ptr<LaneCall> call_;
  int place_;
  wire::LaneSocket* socket_;
  Stage stage_ = Stage::kNew;
  Clock::time_point moved_ = Clock::now();
  wire::Share share_;
  wire::HeadReader heads_;
  v1::LaneReply head_;
  std::string message_;
};

}  // namespace embedshard::client
