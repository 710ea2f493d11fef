// What can be asked of an input array before a kernel sees it, on either back end.
#pragma once

#include <cstdint>
#include <string_view>
#include <variant>

#include "absl/status/status.h"
#include "kernels/batch.h"
#include "kernels/rules/placement.h"
#include "kernels/views.h"

namespace embedshard::kernels {

// Every id belongs to `partition` and, unless the placement is keyed, is in [0, id_limit).
struct IdCheck {
  IndexView ids;
  int64_t id_limit = 0;
  Placement placement;
  int32_t partition = 0;
  // Optional: gets each id's row in the partition. With one partition, that is the id. It is apart
  // from `ids`, or the same array.
  IndexOutput rows;
};

// The offsets start at 0, never fall, and end at `id_count`. Both counts fit kMaxBatchSize.
struct OffsetCheck {
  IndexView offsets;
  int64_t id_count = 0;
  const int32_t* mean_counts = nullptr;  // Optional: one for each bag, at least its length.
  int32_t* copy = nullptr;               // Optional, and apart from `offsets`: gets them.
};

// No element is a NaN or an infinity.
struct FiniteCheck {
  ConstMatrixView matrix;
  std::string_view what;  // Names the matrix in the message, as in "gradient".
};

// A check's output means nothing unless it has passed.
using ArrayCheck = std::variant<IdCheck, OffsetCheck, FiniteCheck>;

struct Verdict {
  absl::Status status;
  BagLengths lengths;  // Of offsets that have passed.
};

}  // namespace embedshard::kernels
