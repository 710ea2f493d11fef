#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/stopwatch.h"
#include "embedshard/v1/lane.pb.h"
#include "server/local/service_door.h"
#include "server/request/transfers.h"

namespace embedshard::server {

// One call, from the first of its frames to the last byte of its reply. Its lanes own it. Any
// thread may call it.
class LaneCall : public std::enable_shared_from_this<LaneCall> {
 public:
  struct Answer {
    absl::Status status;
    std::string message;
    ChargedPayload payload;
  };

  explicit LaneCall(v1::LaneRequest head) : shape_(std::move(head)), missing_(shape_.lanes()) {}

  // False if the frame does not fit those before it. `wake` is called once the call is answered.
  bool Join(const v1::LaneRequest& head, std::function<void()> wake);
  // Where the shares go. It has no memory if the shard has no room, which the answer will say.
  wire::Payload Room(Transfers& transfers);
  // For when a frame has come whole. True if it was the last, and then the caller must Run it.
  bool Arrive(const v1::LaneRequest& head, std::string message, const std::string& caller);
  void Run(ServiceDoor& door);
  // For when the first lane has closed.
  void Cancel() { cancelled_ = true; }

  // True once its first lane has joined, which keeps it alive without the others.
  bool led() const { return (places_ & 1) != 0; }
  // Null until there is one.
  const Answer* answer() const { return answered_ ? &answer_ : nullptr; }

  void NoteProgress() { progress_ = Clock::now(); }
  // True if it lacks bytes, and has had none since then.
  bool StalledSince(Clock::time_point time) const {
    return missing_ > 0 && progress_.load() < time;
  }

 private:
  void Finish(const absl::Status& status, std::string message);

  const v1::LaneRequest shape_;
  std::atomic<int> missing_;
  std::atomic<uint64_t> places_ = 0;  // A bit for each that has joined.
  std::atomic<Clock::time_point> progress_ = Clock::now();
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> answered_ = false;

  std::once_flag admitting_;
  absl::StatusOr<ChargedPayload> request_;
  std::string path_;  // These four are from the first lane.
  std::string caller_;
  std::string authorization_;
  std::string message_;
  Answer answer_;

  Mutex mutex_;
  std::vector<std::function<void()>> wakes_ ABSL_GUARDED_BY(mutex_);
};

// Brings the frames of each call together. Any thread may call it.
class LaneCalls {
 public:
  // As LaneCall::Join, but it gives the call, or null.
  std::shared_ptr<LaneCall> Join(const v1::LaneRequest& head, std::function<void()> wake);

 private:
  struct Gathering {
    std::weak_ptr<LaneCall> call;
    int joined = 0;
  };

  Mutex mutex_;
  std::map<uint64_t, Gathering> gathering_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::server
