// Small kernels, each written once for both devices. An operation is a functor that a back end
// calls on every index in [0, count()), in any order and on any threads. A counter that one adds to
// is in device memory, and the caller zeroes it.
#pragma once

#include <cstdint>
#include <variant>

#include "kernels/host_device.h"
#include "kernels/rules/atomics.h"
#include "kernels/rules/directory.h"
#include "kernels/rules/placement.h"
#include "kernels/views.h"

namespace embedshard::kernels {

// Sets `bytes`, an even number at an even address, to zeros or to ones.
struct FillBytes {
  static constexpr int64_t kStep = 16;

  int64_t count() const { return (bytes + kStep - 1) / kStep; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    auto* const halves = static_cast<uint16_t*>(data);
    for (int64_t at = i * kStep; at < (i + 1) * kStep && at < bytes; at += 2) {
      halves[at / 2] = ones ? 0xFFFF : 0;
    }
  }

  void* data = nullptr;
  int64_t bytes = 0;
  bool ones = false;
};

// to[i] = values[from[i]], or from[i] without `values`. The id `special` becomes `substitute`.
struct MapIds {
  int64_t count() const { return from.size(); }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t id = from[i];
    to.Set(i, special.Is(id) ? substitute : values != nullptr ? values[id] : id);
  }

  IndexView from;
  IndexOutput to;
  const int32_t* values = nullptr;
  MaybeId special;
  int64_t substitute = 0;
};

// Sets bit r % 32 of bits[r / 32] for each r in `rows`. Operations may share their bits.
struct MarkRows {
  int64_t count() const { return rows.size(); }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    uint32_t* const word = bits + (rows[i] >> 5);
    const uint32_t bit = 1U << (rows[i] & 31);
    // Looking first keeps a hot row from queuing up atomics.
    if ((AtomicLoad(word) & bit) != 0) return;
    if ((AtomicOr(word, bit) & bit) == 0 && marked != nullptr) AtomicAdd(marked, 1);
  }

  IndexView rows;
  uint32_t* bits = nullptr;
  int32_t* marked = nullptr;  // Optional: counts the bits that were not set before.
};

// to[i] |= from[i].
struct MergeBits {
  int64_t count() const { return words; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const { to[i] |= from[i]; }

  const uint32_t* from = nullptr;
  uint32_t* to = nullptr;
  int64_t words = 0;
};

// Marks rows as MarkRows does, and lists those that were not marked before, with their ids, in no
// fixed order. Operations may share their bits and their lists.
struct ClaimRows {
  int64_t count() const { return rows.size(); }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t row = rows[i];
    const uint32_t bit = 1U << (row & 31);
    if (row >= end || (only != nullptr && (only[row >> 5] & bit) == 0)) return;
    uint32_t* const word = bits + (row >> 5);
    if ((AtomicLoad(word) & bit) != 0 || (AtomicOr(word, bit) & bit) != 0) return;
    if (usage != nullptr && usage[row].uses == 0) return;
    const int32_t place = AtomicAdd(found, 1);
    found_rows[place] = row;
    found_ids[place] = keys != nullptr ? keys[row] : placement.IdOf(partition, row);
  }

  IndexView rows;
  uint32_t* bits = nullptr;
  int64_t end = 0;                 // Rows from this on are left out.
  const uint32_t* only = nullptr;  // Optional: so are those whose bits are not set here.
  // Of a keyed table, whose free slots are left out too.
  const int64_t* keys = nullptr;
  const SlotUsage* usage = nullptr;
  // Of any other.
  Placement placement;
  int32_t partition = 0;

  int32_t* found = nullptr;
  int64_t* found_rows = nullptr;
  int64_t* found_ids = nullptr;
};

// Writes the sum of squares of each row of a contiguous float32 matrix.
struct SquareRows {
  int64_t count() const { return rows; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t row) const {
    double sum = 0;
    for (int64_t i = row * cols; i < (row + 1) * cols; ++i) sum += double{values[i]} * values[i];
    squares[row] = sum;
  }

  const float* values = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
  double* squares = nullptr;
};

// Counts how many of some rows lie in each of kCount ranges of equal width.
struct RowRanges {
  static constexpr int64_t kCount = 128;

  int64_t count() const { return row_count; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const { AtomicAdd(sizes + rows[i] / width, 1); }

  const int64_t* rows = nullptr;
  int64_t row_count = 0;
  int64_t width = 1;
  int32_t* sizes = nullptr;
};

// Lists the rows that have been counted, each with its slot, range after range.
struct GroupByRange {
  int64_t count() const { return ranges.row_count; }
  EMBEDSHARD_HOST_DEVICE void operator()(int64_t i) const {
    const auto range = static_cast<int>(ranges.rows[i] / ranges.width);
    int32_t place = AtomicAdd(placed + range, 1);
    for (int before = 0; before < range; ++before) place += ranges.sizes[before];
    grouped_rows[place] = ranges.rows[i];
    grouped_slots[place] = slots[i];
  }

  RowRanges ranges;
  const int32_t* slots = nullptr;
  int32_t* placed = nullptr;  // A counter for each range.
  int64_t* grouped_rows = nullptr;
  int32_t* grouped_slots = nullptr;
};

using Operation = std::variant<FillBytes, MapIds, MarkRows, SquareRows, RowRanges, GroupByRange,
                               AddSlots, IndexSlots, FindIds, LendSlots, CountAdmitted, InsertIds,
                               TouchSlots, CountRanks, ReleaseSlots, FreeSlots, RecordSlots,
                               ConfirmRecords, MergeBits, ClaimRows, FindPresent, ReadSlots>;

}  // namespace embedshard::kernels
