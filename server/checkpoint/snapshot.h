#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/shard.h"
#include "server/storage/table_cut.h"

namespace embedshard::server {

// Some of a shard's tables as they were at one moment. None of them may be dropped while it lives,
// and a namespace has one at a time. One thread at a time may change it.
class Snapshot {
 public:
  // One partition of a table.
  struct Table {
    std::shared_ptr<TablePartition> partition;
    SharedTable held;
    int64_t step = 0;
    bool changed = false;
    int64_t rows = 0;
    int64_t candidates = 0;
    bool changes_only = false;  // It has only the rows that have changed since the last checkpoint.

    // The rest are set if it is live.
    TableCut cut;
    Roster candidate_roster;
    uint32_t* earlier_changes = nullptr;  // Null if the table did not track them.
  };

  // Nothing may change the rows during the call. If the budget of host memory or the device has no
  // room for what it takes to be live, it is not. With a budget, the tables are of one namespace.
  static absl::StatusOr<std::unique_ptr<Snapshot>> Take(Shard& shard,
                                                        std::span<const SharedTable> tables,
                                                        bool incremental, int64_t budget);
  // Unless BecomeBase has been called, the tables go on counting changes from the earlier base.
  ~Snapshot();

  // True if rows may change while it is read. Otherwise they may not until it is destroyed.
  bool live() const { return live_; }
  const std::vector<Table>& tables() const { return tables_; }
  RowsAside* aside() const { return aside_.get(); }  // Null unless it is live and being read.

  // Room on a GPU for its largest file, if it is live. Otherwise null.
  char* staging() const { return staging_.data<char>(); }

  // Any thread may call it. As ListIds.
  absl::StatusOr<Listing> List(const Table& table, Listed listed, int64_t cursor,
                               int64_t limit) const;

  // Updates set no more rows aside, and most of the memory is freed.
  void EndReading();
  // It has been saved, so the next increment has what has changed since the cut.
  absl::Status BecomeBase();

 private:
  explicit Snapshot(Shard& shard) : shard_(shard) {}
  absl::Status Allocate(int64_t budget);
  absl::Status Cut(wire::Work& work);
  absl::Status Hold(absl::FunctionRef<absl::Status(wire::Work&)> use);

  Shard& shard_;
  std::vector<Table> tables_;
  bool live_ = false;
  bool is_base_ = false;
  kernels::Buffer bits_;
  kernels::Buffer directories_;
  kernels::Buffer staging_;
  std::shared_ptr<RowsAside> aside_;
};

}  // namespace embedshard::server
