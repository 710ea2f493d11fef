#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "base/stopwatch.h"
#include "kernels/backend.h"
#include "server/storage/directory.h"
#include "server/storage/row_arrays.h"
#include "table/definition.h"
#include "table/footprint.h"
#include "table/layout.h"
#include "table/namespace.h"
#include "table/planner.h"

namespace embedshard::server {

class Outflow;
class Succession;
struct TableCut;

// The rows that a table with a GPU budget has on the GPU.
struct Cache {
  Directory directory;  // From rows to slots. A slot that has had a use is newer than its row.
  RowArrays slots;
  uint32_t clock = 0;  // Counts calls.
  int64_t in_use = 0;  // By the latest call.
};

// What a table keeps in memory. An id has a row, which a keyed table's directory gives and an
// indexed table's placement. Kernels work on slots: the rows themselves, or those of a cache.
struct Storage {
  const RowArrays& slots() const { return cache ? cache->slots : rows; }

  RowArrays rows;                       // In host memory if there is a cache.
  std::optional<Directory> keys;        // From ids to rows.
  std::optional<Directory> candidates;  // Counts the sightings of ids that have no row yet.
  std::unique_ptr<Cache> cache;
  // A bit for each row that has changed since the last checkpoint. Null: any may have.
  std::unique_ptr<kernels::Region> changes;
};

// One partition of a table, or what stands for the table on a shard that has none. Any thread may
// call it, except where noted.
class TablePartition {
 public:
  // Only the holder of the device changes these, apart from promises, reservations and refusals.
  struct Counters {
    std::atomic<int64_t> step = 0;
    std::atomic<bool> changed = false;
    std::atomic<int64_t> ids_looked_up = 0;
    std::atomic<int64_t> ids_updated = 0;
    std::atomic<int64_t> rows_updated = 0;
    std::atomic<int64_t> rows_passed = 0;  // Of lookups' outputs and of gradients.
    std::atomic<int64_t> rows = 0;
    std::atomic<int64_t> weight_bytes = 0;
    std::atomic<int64_t> state_bytes = 0;
    std::atomic<int64_t> index_bytes = 0;
    std::atomic<int64_t> host_bytes = 0;
    std::atomic<int64_t> key_hits = 0;  // This and the next three count distinct ids in lookups.
    std::atomic<int64_t> key_misses = 0;
    std::atomic<int64_t> cache_hits = 0;
    std::atomic<int64_t> cache_misses = 0;
    std::atomic<int64_t> admitted = 0;
    std::atomic<int64_t> evicted = 0;
    std::atomic<int64_t> expired = 0;
    std::atomic<int64_t> most_distinct_ids = 0;  // In an update, or in the lookup before one.
    std::atomic<int64_t> promised_keys = 0;      // This and the next sum the table's Promises.
    std::atomic<int64_t> promised_cache_slots = 0;
    std::atomic<int64_t> reserved = 0;  // Rows that staged updates will add.
    std::atomic<int64_t> non_finite_updates = 0;
    std::atomic<int64_t> non_finite_rows = 0;
    std::atomic<int64_t> next_non_finite_warning = 0;  // In seconds of the steady clock.
  };

  // The definition has passed CheckDefinition. `on_gpu` is false on a shard that has none.
  TablePartition(Namespace space, TableDefinition definition, uint64_t instance,
                 kernels::Placement placement, std::optional<int32_t> partition, bool on_gpu);

  const Namespace& space() const { return space_; }
  const TableDefinition& definition() const { return definition_; }
  const std::string& name() const { return definition_.name; }
  uint64_t instance() const { return instance_; }
  kernels::Placement placement() const { return placement_; }
  Counters& counters() { return counters_; }

  bool alone() const { return alone_; }  // The fleet has no other shard.
  void set_alone(bool alone) { alone_ = alone; }
  // A resize is filling it, and no client may use it yet.
  bool arriving() const { return arriving_; }
  void set_arriving(bool arriving) { arriving_ = arriving; }

  bool has_rows() const { return partition_.has_value(); }
  int32_t partition() const { return partition_.value_or(0); }
  const Footprint& footprint() const { return footprint_; }
  int64_t local_rows() const { return footprint_.rows; }
  // Of an indexed table: how many of those have ids. The last may be spare.
  int64_t rows_with_ids() const;
  bool keyed() const { return footprint_.keyed; }
  bool cached() const { return footprint_.cache_rows.has_value(); }
  bool mapped() const { return keyed() || cached(); }  // Its ids are not simply slots.
  // What a validated feature calls the padding id, if this shard holds it.
  std::optional<int64_t> padding() const;

  int64_t memory_bytes() const {
    return counters_.weight_bytes + counters_.state_bytes + counters_.index_bytes;
  }
  // Since it was made, or since the second was last called.
  Traffic traffic() const;
  void RestartTraffic();

  // The rest are for the holder of the device alone.

  // Enqueues the rows' first values. A restore needs only zeros, and one that is arriving none.
  absl::Status Allocate(kernels::Backend& backend, bool initialize);
  // The memory goes with the result, for which the device is not needed.
  std::unique_ptr<Storage> Free() { return std::move(storage_); }
  bool allocated() const { return storage_ != nullptr; }
  Storage& storage() { return *storage_; }
  int64_t slots() const { return keyed() ? storage_->keys->slots() : local_rows(); }
  // Of the slots, with no map. It has the padding row unless the table is mapped.
  kernels::TableView View() const { return mapped() ? Describe() : fixed_view_; }
  // The same with no copy, if it is not mapped.
  const kernels::TableView& fixed_view() const { return fixed_view_; }
  // Storage::changes.
  const kernels::Region* changes() const { return tracked_ ? storage_->changes.get() : nullptr; }

  // Set while a snapshot of the table is being read.
  const TableCut* cut() const { return cut_; }
  void set_cut(const TableCut* cut) { cut_ = cut; }
  // Set while its rows are being sent to other shards.
  Outflow* outflow() const { return outflow_; }
  void set_outflow(Outflow* outflow) { outflow_ = outflow; }

  // Each waits for the device. A failure loses nothing.
  absl::Status GrowKeys(int64_t rows, kernels::Backend& backend);
  absl::Status GrowCache(int64_t slots, kernels::Backend& backend);
  // Takes all rows as unchanged from now on. A failure leaves all as changed.
  absl::Status TrackChanges(kernels::Backend& backend);
  // Takes all rows as changed.
  void ForgetChanges();

  // Brings the sizes in `counters` up to date.
  void Publish() {
    if (allocated() && (mapped() || !published_)) PublishSizes();
  }

  // Set while it waits to take the rows of a partition that is being altered.
  Succession* succession() const { return succession_.get(); }
  void set_succession(std::shared_ptr<Succession> succession) {
    succession_ = std::move(succession);
  }
  // Changes whenever the arrays of a partition that is not mapped have moved.
  static int64_t moves() { return moves_.load(std::memory_order_relaxed); }

 private:
  friend class Succession;

  absl::Status CheckRowCount() const;
  // Rows with no slots, and a cache if it has one.
  absl::StatusOr<std::unique_ptr<Storage>> NewStorage(kernels::Backend& backend) const;
  void FixView();
  kernels::TableView Describe() const;
  void PublishSizes();

  static inline std::atomic<int64_t> moves_ = 0;

  const Namespace space_;
  TableDefinition definition_;
  const uint64_t instance_;
  const kernels::Placement placement_;
  const std::optional<int32_t> partition_;
  std::atomic<bool> alone_ = false;
  std::atomic<bool> arriving_ = false;
  std::shared_ptr<Succession> succession_;
  mutable Mutex mutex_;
  Traffic earlier_ ABSL_GUARDED_BY(mutex_);  // The counts when the measuring began.
  Clock::time_point measured_since_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  // A step on hundreds of tables reads the rest of each, which lies together for that.
  const Footprint footprint_;
  bool tracked_ = false;
  bool published_ = false;
  const TableCut* cut_ = nullptr;
  Outflow* outflow_ = nullptr;
  std::unique_ptr<Storage> storage_;
  kernels::TableView fixed_view_;
  Counters counters_;
};

// For a counter that only the holder of the device changes. It is many times quicker than +=.
inline int64_t AddAsHolder(std::atomic<int64_t>& counter, int64_t more) {
  const int64_t sum = counter.load(std::memory_order_relaxed) + more;
  counter.store(sum, std::memory_order_release);
  return sum;
}

}  // namespace embedshard::server
