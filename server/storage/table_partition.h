#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "server/storage/directory.h"
#include "server/storage/partition_key.h"
#include "server/storage/row_arrays.h"
#include "table/definition.h"
#include "table/layout.h"

namespace embedshard::server {

struct TableCut;

// A shard's place in its fleet.
struct ShardId {
  int32_t index = 0;
  int32_t count = 1;
};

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

// One partition of a table, which may have no rows. Any thread may call it, except where noted.
class TablePartition {
 public:
  // Only the holder of the device changes these, apart from promises, reservations and refusals.
  struct Counters {
    std::atomic<int64_t> step = 0;
    std::atomic<bool> changed = false;
    std::atomic<int64_t> ids_looked_up = 0;
    std::atomic<int64_t> ids_updated = 0;
    std::atomic<int64_t> rows_updated = 0;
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
  TablePartition(Namespace space, TableDefinition definition, uint64_t instance, ShardId shard,
                 bool on_gpu);

  PartitionKey key() const { return {space_, name(), partition()}; }
  const Namespace& space() const { return space_; }
  const TableDefinition& definition() const { return definition_; }
  const std::string& name() const { return definition_.name; }
  uint64_t instance() const { return instance_; }
  const TableLayout& layout() const { return layout_; }
  Counters& counters() { return counters_; }

  bool alone() const { return shard_.count == 1; }  // The fleet has no other shard.
  bool has_rows() const { return layout_.HasPartitionOn(shard_.index); }
  int32_t partition() const { return has_rows() ? shard_.index - layout_.first_shard : 0; }
  // This shard's share of the rows, or of the capacity.
  int64_t local_rows() const { return local_rows_; }
  int64_t most_local_rows() const { return keyed() ? Directory::kMaxSlots / 2 : kernels::kMaxRows; }
  bool keyed() const { return keyed_; }
  bool cached() const { return cache_rows_.has_value(); }
  bool mapped() const { return keyed() || cached(); }  // Its ids are not simply slots.
  // What a validated feature calls the padding id, if this shard holds it.
  std::optional<int64_t> padding() const;

  int64_t memory_bytes() const {
    return counters_.weight_bytes + counters_.state_bytes + counters_.index_bytes;
  }
  struct Bytes {
    int64_t device = 0;
    int64_t host = 0;
  };
  // About what it takes to hold this many ids, if it is keyed, and otherwise all.
  Bytes BytesFor(int64_t keys, int64_t candidates) const;
  Bytes BytesWhenFull() const;

  // The rest are for the holder of the device alone.

  // Enqueues the initial values, which a restore has no need of.
  absl::Status Allocate(kernels::Backend& backend, bool initialize);
  void Free() { storage_.reset(); }
  bool allocated() const { return storage_ != nullptr; }
  Storage& storage() { return *storage_; }
  // Of the slots, with no map. It has the padding row unless the table is mapped.
  kernels::TableView View() const { return mapped() ? Describe() : fixed_view_; }
  // Storage::changes.
  const kernels::Region* changes() const { return tracked_ ? storage_->changes.get() : nullptr; }

  // Set while a snapshot of the table is being read.
  const TableCut* cut() const { return cut_; }
  void set_cut(const TableCut* cut) { cut_ = cut; }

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

 private:
  kernels::TableView Describe() const;
  void PublishSizes();
  absl::Status GrowChanges(int64_t rows, kernels::Backend& backend);

  const Namespace space_;
  TableDefinition definition_;
  const uint64_t instance_;
  const ShardId shard_;
  const TableLayout layout_;
  int64_t local_rows_ = 0;
  // A step on hundreds of tables reads the rest of each, which lies together for that.
  std::optional<int64_t> cache_rows_;
  bool keyed_ = false;
  bool tracked_ = false;
  bool published_ = false;
  const TableCut* cut_ = nullptr;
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
