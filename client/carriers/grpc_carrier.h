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

// Carries a payload within its call, unless the envelope puts it in a shared buffer. Connects when
// it is first used.
absl::StatusOr<GrpcWay> NewGrpcCarrier(const std::vector<std::string>& addresses,
                                       const FleetOptions& options);

}  // namespace embedshard::client
