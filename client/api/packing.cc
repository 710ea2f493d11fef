#include "embedshard/client/packing.h"

#include "base/status_macros.h"
#include "client/routing/checked_batch.h"

namespace embedshard {

absl::StatusOr<Packing> Packing::Make(std::span<const PackedFeature> features, int keys) {
  ES_ASSIGN_OR_RETURN(auto state, client::PackingState::Make(features, keys));
  return Packing(std::move(state));
}

int64_t Packing::width() const { return state_->width; }

int64_t PackedBatch::rows() const { return batch_->rows; }

std::vector<int64_t> PackedBatch::id_counts() const {
  std::vector<int64_t> counts;
  counts.reserve(batch_->packing->features.size());
  for (const PackedFeature& feature : batch_->packing->features) {
    counts.push_back((*batch_->summaries)[feature.key].ids);
  }
  return counts;
}

}  // namespace embedshard
