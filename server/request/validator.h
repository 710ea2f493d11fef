#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/v1/shard.pb.h"
#include "server/engine/op.h"
#include "server/engine/shard.h"
#include "server/request/named_tables.h"
#include "wire/tensor_codec.h"

namespace embedshard::server {

absl::StatusOr<Pooling> DecodePooling(v1::Feature::Pooling pooling);

// Makes checks of arrays in the payload: on the host if it lies there, and otherwise on the device.
absl::StatusOr<std::vector<kernels::Verdict>> RunChecks(std::span<const kernels::ArrayCheck> checks,
                                                        const wire::Payload& payload, Shard& shard,
                                                        Timing& timing);

// Validates the features of one request: their shapes as they are added, and all their values in
// one pass at the end. The op, whose tables are set, and the payload must outlive it.
class Validator {
 public:
  Validator(Op& op, const wire::Payload& payload, Shard& shard, IdForm form = IdForm::kIds)
      : op_(op), payload_(payload), reader_(payload), shard_(shard), form_(form) {}

  wire::PayloadReader& reader() { return reader_; }

  // Adds a feature to the op, on the one of its tables that has this index.
  absl::Status AddFeature(const v1::Feature& message, int32_t table = 0);
  // The same for one whose arrays are known to be of the right sizes, and to lie in the payload.
  absl::Status AddFeature(const kernels::Feature& feature);
  // Views the gradient of the op's last feature.
  absl::StatusOr<ConstMatrixView> AddGradient(const v1::Tensor& tensor);

  // Checks the values, turns ids into rows, and gives the op the memory that its features are in.
  // `name_features` says whether an error names the feature as well as the table.
  absl::Status Finish(bool name_features, Timing& timing);

 private:
  struct Gradient {
    size_t feature;
    ConstMatrixView values;
  };

  absl::Status CopyOutIndices(Timing& timing);
  absl::Status RefuseStrayIds(const kernels::Feature& feature) const;

  Op& op_;
  const wire::Payload& payload_;
  wire::PayloadReader reader_;
  Shard& shard_;
  const IdForm form_;
  std::vector<size_t> added_;  // Which of the op's features; a ticket's need no check.
  std::vector<Gradient> gradients_;
};

}  // namespace embedshard::server
