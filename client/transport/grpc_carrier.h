#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/client/options.h"
#include "wire/carrier.h"

namespace embedshard::client {

struct GrpcWay {
  std::unique_ptr<wire::Carrier> carrier;
  std::function<std::string()> authorization;  // That its calls send. Any thread may ask.
};

// Carries a small payload within its call, and a large one in stripes before or after it. A payload
// that the envelope puts in a shared buffer is left there. Connects when it is first used.
absl::StatusOr<GrpcWay> NewGrpcCarrier(const std::vector<std::string>& addresses,
                                       const FleetOptions& options);

}  // namespace embedshard::client
