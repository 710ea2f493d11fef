#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "prometheus/collectable.h"
#include "prometheus/metric_family.h"
#include "server/engine/shard.h"
#include "server/writers/paces.h"

namespace embedshard::server {

struct ReplicaLoad {
  std::string role;
  int64_t term = 0;
  int64_t copies = 0;
  int64_t backups = 0;
  int64_t lag_entries = 0;
  int64_t takeovers = 0;
  int64_t divergences = 0;
  int64_t arbiter_errors = 0;
  int64_t fill_bytes = 0;
};

// What the rooms above the engine have to report.
struct ServiceLoad {
  int64_t lookup_bytes = 0;
  int64_t update_bytes = 0;
  int64_t ticket_bytes = 0;
  int64_t shared_bytes = 0;
  int64_t waiting_parts = 0;
  double paused_seconds = 0;
  int64_t last_checkpoint_time = 0;
  int64_t damaged_checkpoints = 0;
  bool saves_fail = false;
  Paces::Map paces;
  bool resizing = false;
  int64_t resize_sent_bytes = 0;
  std::optional<ReplicaLoad> replica;
};

// Reads a shard's memory and its tables' counters at each scrape, without waiting for its device.
// A dropped table's series go with it.
class ShardMetrics : public prometheus::Collectable {
 public:
  ShardMetrics(Shard& shard, std::function<ServiceLoad()> load)
      : shard_(shard), load_(std::move(load)) {}

  std::vector<prometheus::MetricFamily> Collect() const override;

 private:
  Shard& shard_;
  const std::function<ServiceLoad()> load_;
};

}  // namespace embedshard::server
