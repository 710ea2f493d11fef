#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/routing/packing_state.h"
#include "client/routing/route.h"
#include "kernels/jagged.h"
#include "wire/packed.h"

namespace embedshard::client {

// What a PackedBatch is a handle to. It never changes, and refers to none of the caller's memory.
struct CheckedBatch {
  static absl::StatusOr<std::shared_ptr<const CheckedBatch>> Make(
      std::shared_ptr<const PackingState> packing, const Jagged& jagged, Device device);

  // Begins a route for each feature, as CheckFeatures does. The routing must hold the payload.
  Routes BeginRoutes(const std::shared_ptr<Routing>& routing) const;

  // Cuts its output, or that one's gradient, into those of its features' routes.
  template <typename View>
  static std::vector<View> Slice(const View& whole, const Routes& routes) {
    wire::PackedSlicer slicer(whole);
    std::vector<View> slices;
    for (const std::shared_ptr<Route>& route : routes) {
      slices.push_back(slicer.Next(route->feature, route->definition().dim));
    }
    return slices;
  }

  std::shared_ptr<const PackingState> packing;
  Workspace* workspace = nullptr;
  std::optional<bool> by_rows;
  bool goes_packed = false;  // If it is looked up alone, it goes to the shard as it is.

  wire::Payload payload;       // The copies, as `message` describes them.
  v1::PackedFeatures message;  // With no definition, counts or output type.
  kernels::JaggedCheck check;  // Its copies lie in the payload. Do not read its inputs.
  std::shared_ptr<const std::vector<kernels::KeySummary>> summaries;
  std::shared_ptr<const std::vector<int64_t>> id_limits;  // The check's, on the host.
  int64_t rows = 0;
};

// The routes of a saved packed batch's features, with their places in its ticket.
Routes MembersOf(const Route& packed);
// Where each key's ids begin.
std::vector<int64_t> StartsOf(const CheckedBatch& batch);

}  // namespace embedshard::client
