// What a kernel is asked to work on. Every pointer is into the memory of the back end's device.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/host_device.h"
#include "kernels/optimizer.h"
#include "kernels/pooling.h"
#include "kernels/rules/id_index.h"
#include "kernels/rules/ids.h"
#include "kernels/rules/placement.h"
#include "kernels/views.h"

namespace embedshard {

inline constexpr int64_t kMaxDim = 4096;

// An optimizer keeps `arrays` float32 arrays, each with `width` values for every row.
struct StateShape {
  int arrays = 0;
  int64_t width = 0;
  bool accumulates = false;  // The first starts at `initial_accumulator`. All else starts at 0.
};

EMBEDSHARD_HOST_DEVICE StateShape StateShapeOf(Optimizer::Kind kind, int64_t dim) {
  if (kind == Optimizer::Kind::kRowwiseAdagrad) return {1, 1, true};
  if (kind == Optimizer::Kind::kAdagrad) return {1, dim, true};
  if (kind == Optimizer::Kind::kAdam) return {2, dim};
  if (kind == Optimizer::Kind::kFtrl) return {2, dim, true};
  return {};
}

namespace kernels {

// Rows and positions are sorted as 32-bit pairs.
inline constexpr int64_t kMaxRows = (int64_t{1} << 32) - 1;       // Of one TableView.
inline constexpr int64_t kMaxBatchSize = (int64_t{1} << 31) - 1;  // Of ids, and of bags.

inline constexpr int64_t kNoPadding = -1;

// Where a table's rows lie, if not in their order: an array or an index gives each one's slot.
struct RowMap {
  EMBEDSHARD_HOST_DEVICE bool empty() const { return slots == nullptr && index.entries == nullptr; }
  EMBEDSHARD_HOST_DEVICE int64_t SlotOf(int64_t row) const {
    if (slots != nullptr) return slots[row];
    return index.entries != nullptr ? index.Find(row) : row;
  }

  const int32_t* slots = nullptr;
  IdIndex index;
};

// Gives the id in a slot, on which its random bits depend.
struct SlotIds {
  EMBEDSHARD_HOST_DEVICE int64_t IdOf(int64_t slot) const {
    const int64_t row = rows != nullptr ? rows[slot] : slot;
    return keys != nullptr ? keys[row] : placement.IdOf(partition, row);
  }

  Placement placement;
  int32_t partition = 0;
  const int64_t* rows = nullptr;  // In a cache: the row that each slot holds.
  const int64_t* keys = nullptr;  // In a keyed table: the id of each row.
};

// One partition of a table, or rows that a client has fetched.
struct TableView {
  MatrixView weights;  // Contiguous: rows x dim.
  int64_t padding_row = kNoPadding;

  // Only Initialize and Apply read the rest.
  Optimizer optimizer;
  float* state = nullptr;         // The accumulator, or Adam's first moment. See StateShapeOf.
  float* second_state = nullptr;  // Adam's second moment.
  uint64_t key = 0;               // TableKey(name, seed).
  SlotIds ids;
  // Only Apply reads this. Ids, `weights.rows` and `padding_row` then count rows, not slots, so the
  // order of a sum does not depend on where its row lies.
  RowMap map;
};

// The range of a feature's bag lengths, from an OffsetCheck. Kernels choose their paths by it and
// skip the offsets when all bags are equal, so it must be true. The default says nothing.
struct BagLengths {
  int32_t shortest = 0;
  int32_t longest = kMaxBatchSize;
};

// One list of ids on one table. Its output, and its gradient, is outputs() x dim.
struct Feature {
  int32_t table = 0;  // An index into Batch::tables.
  Pooling pooling = Pooling::kNone;
  IndexView ids;      // Rows of the table.
  IndexView offsets;  // Bag b is ids[offsets[b] : offsets[b + 1]]. Ignored with kNone.
  BagLengths lengths;

  // Optional, with kSum: a factor for each id.
  const float* id_weights = nullptr;
  // Optional, with kMean: what to divide each bag by, where other shards hold the rest of it.
  // At least the bag's own count of ids that are not padding, which is the default.
  const int32_t* mean_counts = nullptr;
  // Optional: this feature's gradient for row r is divided by row_frequencies[r].
  const int32_t* row_frequencies = nullptr;
  // With kMax: for each output element, the position in `ids` that won, or -1 in an empty bag.
  // Lookup writes it unless it is null. Apply and SumGradients need it.
  int32_t* argmax = nullptr;

  EMBEDSHARD_HOST_DEVICE int64_t outputs() const {
    return pooling == Pooling::kNone ? ids.size() : offsets.size() - 1;
  }
};

// Tables are distinct. Any number of features, in any order, may name one.
struct Batch {
  std::span<const TableView> tables;
  std::span<const Feature> features;
};

// What differs from one update of a table to the next.
struct TableStep {
  float lr = 0;
  int64_t number = 1;        // Counts the table's updates from 1: Adam's t, and the rounding seed.
  float gradient_scale = 1;  // Multiplies each row's summed gradient.
  uint64_t* rows_updated = nullptr;  // Optional: grows by the number of rows touched.
  // Optional: grows by the number of those that were left as they were, to keep them finite.
  uint64_t* non_finite_rows = nullptr;
};

}  // namespace kernels
}  // namespace embedshard
