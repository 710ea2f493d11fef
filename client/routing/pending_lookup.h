#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "base/status_macros.h"
#include "client/transport/workspace.h"
#include "embedshard/client/fleet.h"

namespace embedshard::client {

// A lookup whose ids have been checked and copied. The rest is in two stages, so that the first can
// go on in the background. One thread at a time may call it.
class PendingLookup {
 public:
  virtual ~PendingLookup() = default;

  virtual absl::Status CheckOutputs(std::span<const MatrixView> outputs) const = 0;
  // May be called again, for newer rows. `interrupted` is as in CallOptions.
  virtual absl::Status Fetch(const std::function<bool()>* interrupted) = 0;
  // The outputs have passed CheckOutputs.
  virtual absl::Status Finish(std::span<const MatrixView> outputs, uintptr_t stream) = 0;
  // Both stages, for a caller that has the outputs already.
  virtual absl::Status FetchInto(std::span<const MatrixView> outputs, uintptr_t stream) {
    ES_RETURN_IF_ERROR(Fetch(nullptr));
    return Finish(outputs, stream);
  }

  virtual std::vector<SavedFeature> saved() const = 0;
  virtual Workspace& workspace() const = 0;
};

}  // namespace embedshard::client
