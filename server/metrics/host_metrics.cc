#include "server/metrics/host_metrics.h"

#include <filesystem>
#include <system_error>
#include <utility>

namespace embedshard::server {
namespace {

auto& Gauges(prometheus::Registry& registry, const char* name, const char* help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
}

}  // namespace

HostMetrics::HostMetrics(prometheus::Registry& registry, std::string directory)
    : directory_(std::move(directory)),
      volume_bytes_(Gauges(registry, "embedshard_checkpoint_volume_bytes",
                           "The size of the checkpoint directory's file system.")),
      free_bytes_(Gauges(registry, "embedshard_checkpoint_volume_free_bytes",
                         "Room that is left in the checkpoint directory.")) {
  Gauges(registry, "embedshard_start_timestamp_seconds", "When the server started.")
      .Add({})
      .SetToCurrentTime();
}

void HostMetrics::Refresh() {
  std::error_code error;
  const std::filesystem::space_info space = std::filesystem::space(directory_, error);
  if (error) return;
  volume_bytes_.Add({}).Set(static_cast<double>(space.capacity));
  free_bytes_.Add({}).Set(static_cast<double>(space.available));
}

}  // namespace embedshard::server
