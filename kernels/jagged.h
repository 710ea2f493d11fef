// Many features' ids in one array, checked and copied in one pass.
#pragma once

#include <cstdint>

#include "kernels/batch.h"
#include "kernels/host_device.h"

namespace embedshard::kernels {

// In JaggedCheck::id_limits, in place of a number of rows.
inline constexpr int64_t kAnyId = 0;
inline constexpr int64_t kUnusedKey = -1;  // Its ids and weights are neither checked nor copied.

// Each key has `bags` bags, and key k's are bounded by offsets[k * bags : (k + 1) * bags + 1]. The
// offsets must start at 0, never fall, and end at the number of ids; each id must be below its
// key's limit; and each weight must be finite. The copies mean nothing unless all that holds.
struct JaggedCheck {
  // Where a key's ids begin. Any value, until the offsets have passed.
  EMBEDSHARD_HOST_DEVICE int64_t StartOf(int32_t key) const {
    return offsets.empty() ? 0 : offsets[int64_t{key} * bags];
  }

  // Checks one of a key's bags + 1 offsets, copies it, and widens `lengths` to the bag that it
  // ends.
  EMBEDSHARD_HOST_DEVICE bool TakeOffset(int32_t key, int32_t i, BagLengths& lengths) const {
    const int64_t place = int64_t{key} * bags + i;
    const int64_t end = offsets[place];
    const int64_t begin = place == 0 ? 0 : offsets[place - 1];
    const int64_t start = StartOf(key);
    if (start < 0 || begin < 0 || end < begin || end > ids.size()) return false;
    if ((place == 0 && end != 0) || (place == offsets.size() - 1 && end != ids.size()))
      return false;
    offsets_copy[place + key] = static_cast<int32_t>(end - start);
    if (i == 0) return true;
    const auto length = static_cast<int32_t>(end - begin);
    if (length < lengths.shortest) lengths.shortest = length;
    if (length > lengths.longest) lengths.longest = length;
    return true;
  }

  IndexView ids;                      // At most kMaxBatchSize.
  IndexView offsets;                  // May be empty if there is one key.
  const float* id_weights = nullptr;  // Optional.
  int32_t keys = 1;
  int32_t bags = 0;
  const int64_t* id_limits = nullptr;  // One for each key.

  IndexOutput ids_copy;
  int32_t* offsets_copy = nullptr;  // bags + 1 for each key, which count from its own first id.
  float* weights_copy = nullptr;
};

struct KeySummary {
  int32_t ids = 0;
  BagLengths lengths{.shortest = kMaxBatchSize, .longest = 0};
};

}  // namespace embedshard::kernels
