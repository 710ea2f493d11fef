#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/task_queue.h"
#include "client/carriers/lanes/lane_pool.h"
#include "embedshard/client/options.h"
#include "wire/carrier.h"

namespace embedshard::client {

// Takes calls with payloads over lanes. Another carrier takes plain messages, and the calls to a
// shard that has no lanes, or none to spare now.
class LaneCarrier final : public wire::Carrier {
 public:
  static absl::StatusOr<std::unique_ptr<LaneCarrier>> Make(
      wire::Carrier& other, std::vector<std::string> addresses, const FleetOptions& options,
      std::function<std::string()> authorization);
  ~LaneCarrier() override { dialer_.stopping = true; }

  // For a shard that says that it takes lanes. Call it before any other thread has the carrier.
  void Accept(int endpoint);

  absl::StatusOr<wire::Payload> NewPayload(int endpoint, wire::Pools& pools,
                                           int64_t size) override {
    return other_.NewPayload(endpoint, pools, size);
  }
  bool SharesDevice(wire::Pools& pools) const override { return other_.SharesDevice(pools); }
  std::unique_ptr<wire::Flight> Begin(const wire::RoundTrip& round_trip,
                                      wire::Traffic& traffic) override;

 private:
  class Flight;

  LaneCarrier(wire::Carrier& other, std::vector<std::string> addresses, const FleetOptions& options,
              std::function<std::string()> authorization);

  wire::Carrier& other_;
  const std::vector<std::string> addresses_;
  const std::function<std::string()> authorization_;
  const int connections_;
  const int crew_;
  const std::chrono::milliseconds keepalive_;
  std::atomic<bool> told_ = false;
  std::vector<std::shared_ptr<LanePool>> pools_;  // Null for a shard with no lanes.
  LaneDialer dialer_;
  TaskQueue helpers_;
};

}  // namespace embedshard::client
