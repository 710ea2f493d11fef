#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "embedshard/v1/replica.pb.h"
#include "wire/carrier.h"

namespace embedshard::client {

// A shard's copies, as a carrier numbers them.
struct Endpoints {
  int first = 0;
  int count = 1;
};

// Keeps track of which copy of each shard serves. Any thread may call it.
class Primaries {
 public:
  using Infos = std::vector<absl::StatusOr<v1::ReplicaInfo>>;

  // The carrier must outlive it.
  Primaries(wire::Carrier& carrier, int endpoints) : carrier_(carrier), known_(endpoints) {}

  // The copy that was last found to serve, or else the first.
  int Of(Endpoints shard) const;
  // Asks the shards' copies, and takes a moment at most. With `suspect`, the present primaries have
  // failed a call. Otherwise they are only slow, and may be so because they have been replaced.
  void Locate(std::span<const Endpoints> shards, bool suspect);

  // Asks each endpoint what it is, and stops early if `enough` is true of the answers so far.
  Infos Ask(std::span<const int> endpoints, std::chrono::milliseconds timeout,
            absl::FunctionRef<bool(const Infos&)> enough) const;

 private:
  struct Known {
    int copy = 0;
    int64_t term = 0;
  };

  wire::Carrier& carrier_;
  mutable Mutex mutex_;
  std::vector<Known> known_ ABSL_GUARDED_BY(mutex_);  // At each shard's first endpoint.
};

}  // namespace embedshard::client
