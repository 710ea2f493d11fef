#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/storage/listing.h"
#include "server/storage/row_lists.h"
#include "server/storage/table_partition.h"
#include "wire/work.h"

namespace embedshard::server {

// What other shards still lack of a partition that is moving to them: at first every row, and then
// those that have changed since they were taken, and the ids that have gone. Only the holder of the
// device may call it.
class Outflow {
 public:
  // Is told by how many bytes that has grown, or why it can no longer be followed.
  using Listener = std::function<void(const absl::StatusOr<int64_t>&)>;

  static absl::StatusOr<std::unique_ptr<Outflow>> Open(TablePartition& table, Listener listener,
                                                       kernels::Backend& backend);

  int64_t bytes() const { return marked_ * row_bytes_ + std::ssize(gone_) * kIdBytes; }
  int64_t row_bytes() const { return row_bytes_; }

  // Rows that are wanted, from where the last call has stopped: a few more than `limit` at most.
  // `next` is 0 if it has reached the last row.
  absl::StatusOr<Listing> Take(int64_t limit, wire::Work& work);
  // Distinct. Some may have come back since, as rows that are wanted.
  std::vector<int64_t> TakeGone();

  // These are for tables that have outflows. Only the device can fail them.
  static absl::Status NoteChanged(std::span<const RowLists> tables, wire::Work& work);
  // The directory of keys has just freed this many slots.
  absl::Status NoteFreed(int64_t count, wire::Work& work);

 private:
  static constexpr int64_t kIdBytes = sizeof(int64_t);

  Outflow(TablePartition& table, Listener listener, std::unique_ptr<kernels::Region> bits);

  static absl::Status Mark(std::span<const RowLists> tables, wire::Work& work);
  // Keeps a failure from the update, unless it is the device's.
  absl::Status Absorb(const absl::Status& status) const;

  TablePartition& table_;
  const Listener listener_;
  const std::unique_ptr<kernels::Region> bits_;
  const int64_t row_bytes_;
  int64_t words_ = 0;   // That may have bits set.
  int64_t marked_ = 0;  // Those bits.
  int64_t cursor_ = 0;  // A word.
  std::vector<int64_t> gone_;
};

}  // namespace embedshard::server
