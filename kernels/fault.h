// What is wrong with one element of a checked array. Both back ends find faults with these
// functions, so they refuse the same input in the same words.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/array_check.h"
#include "kernels/host_device.h"

namespace embedshard::kernels {

struct Fault {
  enum class Kind : uint8_t {
    kNone,
    kIdOutOfRange,
    kIdOfAnotherPartition,
    kFirstOffset,
    kOffset,  // `bound` is the offset before it.
    kLastOffset,
    kMeanCount,  // `bound` is the length of the bag that ends at `position`.
    kNotFinite,  // `position` is row-major, and `value` holds the bits of a float.
  };

  EMBEDSHARD_HOST_DEVICE bool found() const { return kind != Kind::kNone; }

  Kind kind = Kind::kNone;
  int64_t position = 0;
  int64_t value = 0;
  int64_t bound = 0;
};

// Checks id i, and writes its row.
EMBEDSHARD_HOST_DEVICE Fault Examine(const IdCheck& check, int64_t i) {
  const int64_t id = check.ids[i];
  if (!check.placement.keyed && (id < 0 || id >= check.id_limit)) {
    return {Fault::Kind::kIdOutOfRange, i, id};
  }
  if (check.placement.PartitionOf(id) != check.partition)
    return {Fault::Kind::kIdOfAnotherPartition, i, id};
  if (check.rows.data() != nullptr) check.rows.Set(i, check.placement.RowOf(id));
  return {};
}

// Checks offset i, copies it, and widens `lengths` to the bag that ends there.
EMBEDSHARD_HOST_DEVICE Fault Examine(const OffsetCheck& check, int64_t i, BagLengths& lengths) {
  const int64_t end = check.offsets[i];
  if (i == 0 && end != 0) return {Fault::Kind::kFirstOffset, i, end};
  const int64_t begin = i == 0 ? 0 : check.offsets[i - 1];
  if (end < begin || end > check.id_count) return {Fault::Kind::kOffset, i, end, begin};
  if (i == check.offsets.size() - 1 && end != check.id_count) {
    return {Fault::Kind::kLastOffset, i, end};
  }
  if (check.copy != nullptr) check.copy[i] = static_cast<int32_t>(end);
  if (i == 0 || begin < 0) return {};  // A negative offset has an earlier fault to answer for it.
  const auto length = static_cast<int32_t>(end - begin);
  if (check.mean_counts != nullptr && check.mean_counts[i - 1] < length) {
    return {Fault::Kind::kMeanCount, i, check.mean_counts[i - 1], length};
  }
  if (length < lengths.shortest) lengths.shortest = length;
  if (length > lengths.longest) lengths.longest = length;
  return {};
}

// The lengths to start from, which are also those of no bags at all.
EMBEDSHARD_HOST_DEVICE BagLengths NoLengths(const OffsetCheck& check) {
  return {.shortest = static_cast<int32_t>(check.id_count), .longest = 0};
}

// What can be told without reading the array. No element may be examined unless this passes.
absl::Status CheckShape(const ArrayCheck& check);

// OK if no fault was found.
absl::Status Describe(const ArrayCheck& check, const Fault& fault);

}  // namespace embedshard::kernels
