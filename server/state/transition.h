#pragma once

#include <atomic>
#include <memory>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "embedshard/v1/resize.pb.h"
#include "server/engine/shard.h"
#include "server/writers/writer_registry.h"

namespace embedshard::server {

// With no ledger.
v1::Inheritance InheritanceOf(const Shard& shard);

// A shard's way from one layout to the next, as all of its copies know it. Any thread may ask it.
// It is changed through ShardState::Apply alone, by one thread at a time.
class Transition {
 public:
  Transition(Shard& shard, WriterRegistry& writers) : shard_(shard), writers_(writers) {}

  std::shared_ptr<const v1::ResizePlan> plan() const;  // Null unless a resize is under way.
  bool prepared() const { return prepared_; }          // Only shard 0's word ends it then.
  bool joining() const { return joining_; }
  bool frozen() const { return prepared_ || joining_; }  // No client may use the shard.

  // ABORTED if the plan is not for the tables that the shard has.
  absl::Status CheckCurrent(const v1::ResizePlan& plan) const;

  absl::Status Begin(const v1::ResizePlan& plan, Timing& timing);
  absl::Status Prepare(const v1::Inheritance& inheritance, Timing& timing);
  absl::Status End(bool commit, Timing& timing);

 private:
  absl::StatusOr<std::vector<SharedTable>> TablesOf(const v1::ResizePlan& plan) const;

  Shard& shard_;
  WriterRegistry& writers_;
  std::atomic<bool> prepared_ = false;
  std::atomic<bool> joining_ = false;
  mutable Mutex mutex_;
  std::shared_ptr<const v1::ResizePlan> plan_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::server
