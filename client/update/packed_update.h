#pragma once

#include <span>

#include "absl/status/status.h"
#include "client/update/update_messages.h"

namespace embedshard::client {

// As EncodeFeatures, but a saved feature may be a packed batch. An update of just one that went to
// the shard as it is goes the same way, with no work for each feature.
absl::Status EncodeUpdate(Session& session, std::span<const SavedFeature> features,
                          std::span<const ConstMatrixView> gradients, const EncodeOptions& options,
                          UpdateMessages& update);

}  // namespace embedshard::client
