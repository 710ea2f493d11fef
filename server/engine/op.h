// Requests that have been validated, ready for the device. Every view here is of memory that the
// device can reach, and ids have become this shard's rows, unless their table is keyed.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "base/stopwatch.h"
#include "kernels/batch.h"
#include "kernels/block_pool.h"
#include "server/storage/table_partition.h"
#include "table/row_field.h"

namespace embedshard::server {

class Batch;
class Promise;

// Where a request's time went, in seconds.
struct Timing {
  double queue = 0;   // Waiting for a thread, and for the device.
  double copy = 0;    // Between host and device memory.
  double check = 0;   // Validating.
  double kernel = 0;  // In the back end's other operations.
};

// What a client calls one of its lookups: shard.proto's `source` and `sequence`.
struct LookupName {
  auto operator<=>(const LookupName&) const = default;

  uint64_t source = 0;  // 0: it has no name.
  int64_t sequence = 0;
};

// Consecutive features of an update that are consecutive features of one lookup.
struct FeatureRun {
  LookupName name;
  std::shared_ptr<Batch> lookup;
  int32_t first = 0;  // In the lookup.
  int32_t count = 0;
};

struct Op {
  std::vector<std::shared_ptr<TablePartition>> tables;  // Distinct. One table's lie together.
  std::vector<kernels::Feature> features;
  std::vector<kernels::Loan> memory;  // That the views point into.
  // What the device has worked out from exactly these features, if it has met them before.
  std::shared_ptr<Batch> batch;
  std::vector<std::shared_ptr<Promise>> promises;  // Of room for an update of these features.
  LookupName name;                                 // Of a lookup.
  // Set for a lookup whose features share one output: Shard::drops, as of when its tables were
  // found.
  std::optional<int64_t> packed;
  bool eviction_put_off = false;  // A result: memory was too short for it.

  int64_t id_count() const {
    int64_t count = 0;
    for (const kernels::Feature& feature : features) count += feature.ids.size();
    return count;
  }
};

struct LookupOp : Op {
  std::vector<MatrixView> outputs;  // One for each feature.
  bool will_update = false;         // So keep room and sort the ids. Cleared if there is none.
  // Sorts before the reply, because the client would wait for the same GPU meanwhile.
  bool sort_at_once = false;
  std::optional<uintptr_t> stream;  // As in wire::Handover.
};

struct UpdateOp : Op {
  std::vector<ConstMatrixView> gradients;  // One for each feature.

  // One for each table.
  std::vector<float> learning_rates;
  std::vector<float> gradient_scales;
  std::vector<int64_t> steps;  // The result.

  bool staged = false;  // Room for its new rows has been set aside.
  // Those reservations, and its share of the bytes in flight.
  std::vector<std::shared_ptr<void>> claims;
  std::vector<FeatureRun> runs;     // Of those features that have come by ticket.
  std::optional<uintptr_t> stream;  // As in wire::Handover.
};

// Reads or writes rows of one table, which its one feature names.
struct RowsOp : Op {
  using Field = FieldValues;

  std::vector<Field> fields;

  // These are for a restore's writes.
  IndexView places;            // If given: which row of the values each id has.
  bool only_existing = false;  // Leaves out the ids that a keyed table lacks.

  // If set, a write only makes room for its ids, after this many other new ones, and counts its
  // own.
  std::optional<int64_t> make_room_after;
  int64_t new_ids = 0;
};

}  // namespace embedshard::server
