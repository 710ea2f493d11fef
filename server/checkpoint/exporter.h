#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <optional>
#include <stop_token>

#include "base/mutex.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "server/checkpoint/snapshot.h"
#include "server/store/long_task.h"
#include "wire/stored/data_file.h"

namespace embedshard::server {

// Hands a snapshot of one table to a client, a piece at a time. It reads only a little ahead of
// that client. One thread at a time may call it.
class Exporter {
 public:
  // Nothing may change the rows during the call. Request `stop` before the result is destroyed.
  static absl::StatusOr<std::unique_ptr<Exporter>> Begin(Shard& shard, const SharedTable& table,
                                                         std::stop_token stop);

  bool live() const { return snapshot_->live(); }
  absl::Status Handle(const v1::ExportRequest& request, v1::ExportResponse& reply);

 private:
  explicit Exporter(std::unique_ptr<Snapshot> snapshot) : snapshot_(std::move(snapshot)) {}

  absl::Status Offer(const DataFile& rows, const std::stop_token& stop);
  absl::Status SendIds(int64_t cursor, v1::ExportResponse& reply) const;
  absl::Status SendRows(int64_t cursor, v1::ExportResponse& reply);

  const std::unique_ptr<Snapshot> snapshot_;
  Mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<v1::ExportResponse> pieces_ ABSL_GUARDED_BY(mutex_);
  int64_t first_ ABSL_GUARDED_BY(mutex_) = 0;  // The number of the first of those.
  std::optional<absl::Status> end_ ABSL_GUARDED_BY(mutex_);
  std::optional<LongTask> reading_;  // Last, as it uses the rest.
};

}  // namespace embedshard::server
