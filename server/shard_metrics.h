#pragma once

#include <vector>

#include "prometheus/collectable.h"
#include "prometheus/metric_family.h"
#include "server/service.h"

namespace embedshard::server {

// Reads a shard's memory and its tables' counters at each scrape, without waiting for its device.
// A dropped table's series go with it.
class ShardMetrics : public prometheus::Collectable {
 public:
  explicit ShardMetrics(Service& service) : service_(service) {}

  std::vector<prometheus::MetricFamily> Collect() const override;

 private:
  Service& service_;
};

}  // namespace embedshard::server
