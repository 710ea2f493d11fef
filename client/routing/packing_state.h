#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "client/routing/feature_messages.h"
#include "client/session/connection.h"
#include "embedshard/client/packing.h"

namespace embedshard::client {

// What a Packing is a handle to: all that can be worked out before any batch. Any thread may call
// it.
class PackingState {
 public:
  static absl::StatusOr<std::shared_ptr<const PackingState>> Make(
      std::span<const PackedFeature> features, int keys);

  Connection& connection() const { return *features[0].table.state().connection; }
  struct Limits {
    const int64_t* ids = nullptr;  // JaggedCheck::id_limits, in a workspace's memory.
    bool narrow = true;            // Every table's ids fit 32 bits.
    std::shared_ptr<const std::vector<int64_t>> on_host;
  };

  absl::StatusOr<Limits> LimitsOn(Workspace& workspace) const;

  std::vector<PackedFeature> features;
  int keys = 0;
  TableList tables;
  int64_t width = 0;
  bool pooled = false;
  bool shard_can_pool = true;  // No feature has to go by rows.
  bool any_frozen = false;
  int first_unweighted = -1;  // A feature that is not kSum, if there is one.

  uint64_t name = 0;
  v1::Packing message;
  mutable std::atomic<bool> sent = false;  // So the shard may know it by its name.

 private:
  absl::Status Add(const PackedFeature& feature);

  struct Copy {
    Limits limits;
    int64_t redefinitions = -1;         // As of which they are.
    std::vector<kernels::Loan> memory;  // Another thread may still read an earlier one.
  };

  std::vector<bool> used_keys_;
  mutable Mutex mutex_;
  mutable std::map<Workspace*, Copy> copies_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace embedshard::client
