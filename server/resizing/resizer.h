#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "embedshard/v1/resize.pb.h"
#include "server/checkpoint/checkpointers.h"
#include "server/checkpoint/gate.h"
#include "server/resizing/mover.h"
#include "server/resizing/shard_links.h"
#include "server/store/long_task.h"

namespace embedshard::server {

// A shard's side of the Resizes service. Any thread may call it.
class Resizer {
 public:
  // All that it is given must outlive it.
  Resizer(ShardState& state, Checkpointers& checkpointers, Dial dial)
      : state_(state),
        shard_(state.shard()),
        checkpointers_(checkpointers),
        dial_(std::move(dial)) {}
  ~Resizer() { StepDown(); }

  absl::Status Handle(const v1::ResizePlan& request, v1::Progress& reply);
  absl::Status Handle(const v1::MoveRowsRequest& request, v1::Progress& reply);
  absl::Status Handle(const v1::PrepareResizeRequest& request, v1::PrepareResizeResponse& reply);
  absl::Status Handle(const v1::EndResizeRequest& request, v1::EndResizeResponse& reply);
  absl::Status Put(const v1::PutRowsRequest& request, const wire::Payload& payload);

  // Every call of a client must pass the first, and one that changes rows the second too.
  Gate& freeze() { return freeze_; }
  Gate& pace() { return pace_; }

  // For a primary: ends a resize that has lost its client, or asks shard 0 what has become of it.
  // Does not wait for a call that is under way.
  void Expire(Clock::time_point now);
  // For a primary that is about to stop: ends any resize, which may take some seconds.
  void Leave();
  // For a copy that does not serve: forgets its own part in one.
  void StepDown();

  bool busy() const { return busy_ || state_.transition().plan() != nullptr; }
  int64_t sent_bytes() const { return sent_bytes_; }

 private:
  // What only the primary that has begun a resize knows of it.
  struct Run {
    Run(const v1::ResizePlan& given, const Dial& dial) : plan(given), links(dial, plan.next()) {}

    const v1::ResizePlan plan;
    ShardLinks links;
    std::atomic<Clock::time_point> renewed = Clock::now();
    std::stop_source stop;
    std::optional<LongTask> beginning;  // This and the next are set under Resizer::mutex_.
    std::unique_ptr<Mover> mover;
    std::map<int32_t, int64_t> rounds;  // The latest of each sender, under Resizer::changing_.
  };

  absl::StatusOr<std::shared_ptr<Run>> Find(uint64_t resize, bool renew = true);
  absl::Status CheckReachesShardZero(Run& run, Pacer& pacer) const;
  absl::Status Begin(Run& run, Pacer& pacer);
  absl::Status Freeze(const v1::PrepareResizeRequest& request, const Run& run);
  absl::Status End(bool commit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndRun() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Whether the resize has been committed. Shard 0 gives it up if it has not.
  absl::StatusOr<bool> AskShardZero(const v1::ResizePlan& plan) const;

  ShardState& state_;
  Shard& shard_;
  Checkpointers& checkpointers_;
  const Dial dial_;
  Gate freeze_;
  Gate pace_;
  std::atomic<bool> busy_ = false;
  std::atomic<int64_t> sent_bytes_ = 0;

  Mutex mutex_;
  Mutex changing_ ABSL_ACQUIRED_AFTER(mutex_);  // Rows are put, or the resize ends.
  std::shared_ptr<Run> run_ ABSL_GUARDED_BY(mutex_);
  uint64_t ended_ ABSL_GUARDED_BY(mutex_) = 0;  // The latest resize to have.
  bool leaving_ ABSL_GUARDED_BY(mutex_) = false;
  bool settled_ ABSL_GUARDED_BY(mutex_) = true;         // Every shard has heard how that has ended.
  Clock::time_point prepared_ ABSL_GUARDED_BY(mutex_);  // When it was last asked to be.
  Clock::time_point looked_ ABSL_GUARDED_BY(mutex_);    // For a later membership.
  uint64_t asked_ ABSL_GUARDED_BY(mutex_) = 0;          // The resize that the next is about.
  std::future<absl::StatusOr<bool>> answer_ ABSL_GUARDED_BY(mutex_);
  TaskQueue retiring_{1};
};

}  // namespace embedshard::server
