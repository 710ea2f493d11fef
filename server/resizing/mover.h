#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/task_queue.h"
#include "embedshard/v1/resize.pb.h"
#include "server/checkpoint/gate.h"
#include "server/resizing/parcels.h"
#include "server/resizing/shard_links.h"
#include "server/storage/outflow.h"

namespace embedshard::server {

// Sends the partitions that a shard gives up to their next owners, while updates change them. Any
// thread may call it.
//
// It sweeps them, and sends again the rows that have changed behind it. A busy shard could change
// rows faster than that for ever. So `pace` is closed whenever less than half of what has been sent
// has brought the end nearer, and the work ends within twice the partitions' bytes.
class Mover {
 public:
  // Begins at once. All that it is given must outlive it. It adds to `sent_bytes`.
  Mover(const v1::ResizePlan& plan, Shard& shard, ShardLinks& links, Gate& pace,
        std::atomic<int64_t>& sent_bytes);
  ~Mover() { Stop(); }

  // Waits for its thread. Any later call fails.
  void Stop();

  // Each waits a little, and returns the work's failure. The first is done once few rows are left.
  absl::Status AwaitNearEnd(v1::Progress& progress);
  // For when nothing changes any more: done once all has been sent.
  absl::Status AwaitEnd(v1::Progress& progress);

 private:
  enum class Stage : uint8_t { kStarting, kSweeping, kNearEnd, kEnded };
  struct Source {
    std::shared_ptr<TablePartition> table;
    TableLayout next;
    std::unique_ptr<Outflow> outflow;
  };

  absl::Status Await(Stage stage, v1::Progress& progress);
  void NoteMore(const absl::StatusOr<int64_t>& bytes);
  void Pace() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // The rest are its thread's.
  absl::Status Run(const std::stop_token& stop);
  absl::Status Open();
  void Close();
  absl::Status SendRound(const std::stop_token& stop);
  absl::Status SendCandidates(const Source& source, const std::stop_token& stop);
  absl::Status Send(std::vector<Parcel> parcels, const std::stop_token& stop);

  const v1::ResizePlan& plan_;
  Shard& shard_;
  ShardLinks& links_;
  Gate& pace_;
  std::atomic<int64_t>& sent_bytes_;

  std::vector<Source> sources_;
  std::vector<std::shared_ptr<TablePartition>> tables_;  // Theirs.
  size_t turn_ = 0;
  int64_t round_ = 0;

  Mutex mutex_;
  std::condition_variable_any changed_;
  Stage stage_ ABSL_GUARDED_BY(mutex_) = Stage::kStarting;
  bool ending_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  // In bytes, as the outflows count them. What is on its way counts as left.
  int64_t first_left_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t left_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t done_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t sent_ ABSL_GUARDED_BY(mutex_) = 0;  // Of payloads.

  TaskQueue senders_;
  std::jthread thread_;  // Last, to stop first.
};

}  // namespace embedshard::server
