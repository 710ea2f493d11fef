// The arguments of the kernels that move ids and rows about without doing sums on them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/batch.h"
#include "kernels/host_device.h"
#include "kernels/initializer.h"
#include "kernels/rules/placement.h"
#include "kernels/views.h"

namespace embedshard::kernels {

// Within device memory. The addresses and the size are multiples of 4.
struct BlockCopy {
  const void* from = nullptr;
  void* to = nullptr;
  int64_t bytes = 0;
};

// to[to_rows[i], :] = from[from_rows[i], :] for each i, rounded to nearest. The matrices have equal
// `cols`, any strides and any types. A side without a list counts 0, 1, 2, ... through all of its
// rows. `to_rows` has no repeats.
struct RowCopy {
  ConstMatrixView from;
  MatrixView to;
  IndexView from_rows;
  IndexView to_rows;
  bool add = false;  // Adds to what `to` holds.

  // A list counts as given when it is not empty, so copy no rows by making the other side empty.
  EMBEDSHARD_HOST_DEVICE int64_t count() const {
    if (!from_rows.empty()) return from_rows.size();
    if (!to_rows.empty()) return to_rows.size();
    return from.rows < to.rows ? from.rows : to.rows;
  }
};

struct DistinctCount {
  int32_t count = 0;
  int32_t sought_place = -1;  // Among the distinct ids, if it is one of them.
};

// Removes the repeats from `ids`, which may be any values. Each array has room for ids.size().
struct Deduplication {
  IndexView ids;
  IndexOutput unique;              // The distinct ids, in the order in which they first occur.
  int32_t* frequencies = nullptr;  // Optional: how often each of them occurs.
  int32_t* inverse = nullptr;      // ids[i] == unique[inverse[i]].
  MaybeId sought;
  DistinctCount* result = nullptr;
};

// Divides ids, with their bags, among the partitions that hold them. Ids keep their order within a
// partition. Padding is left out of bags, and a bag is left out of a partition that has none of its
// ids.
struct Partitioning {
  IndexView ids;
  IndexView offsets;                  // Empty: there are no bags, and each id counts as one.
  const float* id_weights = nullptr;  // Optional.
  MaybeId padding;                    // Ignored without bags.
  Placement placement;

  // Each has partitions + 1 values.
  int32_t* id_starts = nullptr;
  int32_t* bag_starts = nullptr;

  // Partition p's values are [id_starts[p], id_starts[p + 1]). Each has room for ids.size().
  IndexOutput sorted_ids;
  float* sorted_weights = nullptr;  // With id_weights.

  // Partition p's values are [bag_starts[p], bag_starts[p + 1]). Each has room for most_bags().
  int32_t* places = nullptr;     // Which of the input's bags each is, ascending.
  int32_t* bag_sizes = nullptr;  // Optional, with bags: the ids that it has over all partitions.
  // With bags; room for most_bags() + partitions. Partition p's offsets start at bag_starts[p] + p.
  // They count from 0, and there is one more of them than it has bags.
  int32_t* sorted_offsets = nullptr;

  int64_t most_bags() const {
    const int64_t spread = (offsets.size() - 1) * placement.partitions;
    return offsets.empty() || spread > ids.size() ? ids.size() : spread;
  }
};

// Gives the slots that are listed, or else all of the table's, their initial values.
struct Initialization {
  EMBEDSHARD_HOST_DEVICE int64_t count() const {
    return slots.data() != nullptr ? slots.size() : table.weights.rows - first;
  }
  EMBEDSHARD_HOST_DEVICE int64_t Slot(int64_t i) const {
    return slots.data() != nullptr ? slots[i] : first + i;
  }

  TableView table;
  Initializer init;
  IndexView slots;
  int64_t first = 0;  // Without `slots`, it is of the rows from this one on.
  bool keeps_weights = false;
};

}  // namespace embedshard::kernels
