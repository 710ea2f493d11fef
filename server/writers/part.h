// What a writer's ranks send, and what they are told. shard.proto says more of each field.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/engine/op.h"

namespace embedshard::server {

// One rank's share of an update, validated.
struct Part {
  // kIdle stands in for a rank that has left, and is never sent.
  enum class Kind : uint8_t { kApply, kStage, kCommit, kSkip, kFail, kWrite, kIdle };
  enum class Reduction : uint8_t { kMean, kMeanOfActive, kSum };

  // What kCommit changes in a staged table.
  struct Revision {
    bool operator==(const Revision&) const = default;

    std::string table;
    std::optional<float> lr;
    float gradient_scale = 1;
  };

  int32_t rank = 0;
  Kind kind = Kind::kIdle;
  Reduction reduction = Reduction::kMean;
  bool want_norms = false;  // With kStage.
  bool may_stage = false;   // With kApply and kStage.
  bool hold = false;        // With those and kWrite.
  UpdateOp op;              // With kApply and kStage. Its claims hold any part's charge.
  int64_t payload_bytes = 0;
  std::vector<RowsOp> writes;       // With kWrite: one for each partition.
  std::vector<Revision> revisions;  // With kCommit, sorted by table.
  absl::Status failure;             // With kFail.
};

// Whether a staged update outlasts its writer, and what kind of parts asked for that.
enum class Holding : uint8_t { kNone, kAfterStage, kAfterApply };

// What is known of an update that some shard holds.
struct HeldUpdate {
  uint64_t writer = 0;
  int first_rank = 0;
  int64_t number = 0;
  bool ended = false;
  std::optional<std::vector<Part::Revision>> commit;
};

struct Norm {
  std::string table;
  double squared = 0;
  int32_t partition = 0;
};

// What became of an update. It is the same for all of its parts.
struct Outcome {
  enum class Kind : uint8_t { kRefused, kApplied, kStaged, kSkipped };

  Kind kind = Kind::kRefused;
  absl::Status error;
  bool ended = false;               // `error` has ended the writer.
  std::vector<Norm> squared_norms;  // With kStaged.
  Timing timing;                    // Of carrying it out.
};

// Answers one call, once, on any thread. It runs under WriterRegistry's lock, so it must be quick
// and must not call that.
using Answer = std::function<void(const absl::StatusOr<Outcome>&)>;

}  // namespace embedshard::server
