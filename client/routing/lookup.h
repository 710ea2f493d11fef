#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/routing/pending_lookup.h"
#include "client/routing/route.h"
#include "client/session/session.h"

namespace embedshard::client {

// A lookup of separate features, each of which goes its own way to the shards that hold its ids.
class Lookup : public PendingLookup {
 public:
  // Routes the features, and copies all that it needs of them. With `save`, an update will follow.
  static absl::StatusOr<std::unique_ptr<Lookup>> Begin(Connection& connection,
                                                       std::span<const Feature> features,
                                                       std::span<const DType> dtypes, Device device,
                                                       bool save);
  // The same for routes that CheckFeatures, or a packed batch, has begun.
  absl::Status BeginWith(Routes routes, std::span<const DType> dtypes, bool save);

  absl::Status CheckOutputs(std::span<const MatrixView> outputs) const override;
  absl::Status Finish(std::span<const MatrixView> outputs, uintptr_t stream) override;
  std::vector<SavedFeature> saved() const override { return {routes_.begin(), routes_.end()}; }
  Workspace& workspace() const override { return workspace_; }

 protected:
  Lookup(Connection& connection, Workspace& workspace)
      : PendingLookup(connection), workspace_(workspace) {}
  std::vector<ShardCall> Calls() override { return calls_; }
  absl::Status Receive(std::span<ShardCall> calls) override;

  absl::Status Reroute() override;

 private:
  absl::Status Prepare(std::span<const DType> dtypes, bool save, wire::Work& work);
  absl::Status Encode(wire::Work& work);
  absl::StatusOr<ConstMatrixView> Received(const Route& route, int partition) const;
  absl::Status Combine(std::span<MatrixView> targets, wire::Work& work);
  absl::Status Pool(std::span<const MatrixView> rows, std::span<const MatrixView> outputs,
                    uintptr_t stream, wire::Work& work);

  Workspace& workspace_;
  Routes routes_;
  bool will_update_ = false;
  std::vector<DType> dtypes_;  // This and the next are of each route's output.
  std::vector<DType> wire_types_;
  std::vector<ShardCall> calls_;
};

// Routes features for an update that has no lookup before it. Fetches the rows that kMax needs.
absl::StatusOr<std::vector<SavedFeature>> PrepareUpdate(Connection& connection,
                                                        std::span<const Feature> features,
                                                        Device device);

}  // namespace embedshard::client
