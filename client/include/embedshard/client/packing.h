// Many features as one array of ids and one output. docs/cpp-client.md has an example.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/client/table.h"

namespace embedshard {

namespace client {
struct CheckedBatch;
class PackingState;
}  // namespace client

struct PackedFeature {
  Table table;
  int key = 0;  // Which of a batch's lists of ids it reads. No two features read the same.
  Pooling pooling = Pooling::kSum;
  bool scale_grad_by_freq = false;  // As in Input.
  bool frozen = false;              // Updates leave it out.
};

// What stays the same from batch to batch. Make it once. Cheap to copy; any thread may use it.
//
// Pooled features lie side by side in the output, in their order: it has a row for each bag, and
// the sum of their dims as its width. With kNone they must all have one dim, and lie one below
// another, with a row for each id. A packing cannot have both kinds.
class Packing {
 public:
  // A batch has `keys` lists of ids. Those that no feature reads are ignored.
  static absl::StatusOr<Packing> Make(std::span<const PackedFeature> features, int keys);

  int64_t width() const;

 private:
  friend class Fleet;

  explicit Packing(std::shared_ptr<const client::PackingState> state) : state_(std::move(state)) {}

  std::shared_ptr<const client::PackingState> state_;
};

// The ids of one key after another. Every key has the same number of bags.
struct Jagged {
  IndexView ids;
  // keys x bags + 1 of them, from 0 to the number of ids. May be empty for one key with kNone.
  IndexView offsets;
  std::span<const float> per_sample_weights;  // Empty, or one for each id if all features are kSum.
  std::optional<bool> by_rows;                // As in Input, for all features.
};

// A Jagged that has been checked and copied, from Fleet::Pack. Cheap to copy.
class PackedBatch {
 public:
  int64_t rows() const;                    // Of its output.
  std::vector<int64_t> id_counts() const;  // For each feature.

 private:
  friend class Fleet;

  explicit PackedBatch(std::shared_ptr<const client::CheckedBatch> batch)
      : batch_(std::move(batch)) {}

  std::shared_ptr<const client::CheckedBatch> batch_;
};

}  // namespace embedshard
