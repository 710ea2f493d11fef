#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "wire/carrier.h"
#include "wire/door.h"

namespace embedshard::client {

// Calls shards that are in this process as functions, and hands them payloads that are on their
// device as they lie. Another carrier takes plain messages, and all calls unless every shard is
// here.
class DirectCarrier final : public wire::Carrier {
 public:
  // `other` must outlive it.
  DirectCarrier(wire::Carrier& other, int endpoints, std::function<std::string()> authorization)
      : other_(other), authorization_(std::move(authorization)), doors_(endpoints) {}

  // Call it before any other thread has the carrier.
  void Accept(int endpoint, uint64_t local_key) { doors_[endpoint] = wire::FindDoor(local_key); }
  // True if payloads in these pools are handed over, so that a Shortcut is of use.
  bool HandsOver(wire::Pools& pools) const { return AllOpen() && AllOn(pools); }

  absl::StatusOr<wire::Payload> NewPayload(int endpoint, wire::Pools& pools, int64_t size) override;
  bool SharesDevice(wire::Pools& pools) const override {
    return AllOn(pools) || other_.SharesDevice(pools);
  }
  std::unique_ptr<wire::Flight> Begin(const wire::RoundTrip& round_trip,
                                      wire::Traffic& traffic) override;

 private:
  class Flight;

  bool AllOpen() const;
  bool AllOn(wire::Pools& pools) const;

  wire::Carrier& other_;
  const std::function<std::string()> authorization_;
  std::vector<std::shared_ptr<wire::Door>> doors_;
};

}  // namespace embedshard::client
