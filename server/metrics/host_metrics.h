#pragma once

#include <string>

#include "prometheus/gauge.h"
#include "prometheus/registry.h"

namespace embedshard::server {

// When the server started, and how full its checkpoint volume is. The registry must outlive it.
class HostMetrics {
 public:
  // With no `directory`, there are no series of the volume.
  HostMetrics(prometheus::Registry& registry, std::string directory);

  // It waits for as long as a network file system hangs, so no scrape may call it.
  void Refresh();

 private:
  const std::string directory_;
  prometheus::Family<prometheus::Gauge>& volume_bytes_;
  prometheus::Family<prometheus::Gauge>& free_bytes_;
};

}  // namespace embedshard::server
