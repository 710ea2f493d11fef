// Checks features, and decides how they travel, on the device where their arrays are.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/routing/split.h"
#include "client/transport/workspace.h"
#include "embedshard/client/fleet.h"

namespace embedshard::client {

struct CheckedBatch;
struct Route;
using Routes = std::vector<std::shared_ptr<Route>>;

// What the routes of one call have in common.
struct Routing {
  Workspace* workspace = nullptr;
  std::vector<kernels::Loan> memory;
  int64_t version = 0;                      // Of the session that the tickets are from.
  std::vector<uint64_t> tickets;            // For each shard, or 0.
  mutable std::atomic<bool> spent = false;  // An update has used those.
  // Set if the ids of the routes that go by rows were sorted ahead of their update.
  std::shared_ptr<kernels::Plan> plan;
  size_t pooled_here = 0;  // How many such routes have ids.
};

// All that a lookup or an update needs of one feature. It refers to none of the caller's memory.
struct Route {
  const TableDefinition& definition() const { return table.definition(); }
  // A feature that goes by rows is pooled here, from a small table of its distinct rows.
  kernels::TableView LocalTable(const MatrixView& rows) const {
    return {.weights = rows, .padding_row = padding_row};
  }

  Table table;
  std::shared_ptr<Routing> routing;
  // A checked copy. By rows, its ids are places among the distinct ones.
  kernels::Feature feature;
  int64_t outputs = 0;                // The rows of its output, and of its gradient.
  std::optional<bool> asked_by_rows;  // These two are from its Input.
  bool scale_grad_by_freq = false;
  // Calls that share a round trip are numbered, and each goes the way that it would go alone.
  int call = 0;

  bool by_rows = false;
  bool keeps_rows = false;  // The caller has asked for that way, and may want weights' gradients.
  IndexView distinct;
  int64_t padding_row = kernels::kNoPadding;
  size_t place_in_plan = 0;
  MatrixView rows;  // As of the lookup, if they are kept.

  Split split;  // Of the distinct ids if it goes by rows.

  // Set if it stands for all the features of a packed batch. Of the above, it then has only the
  // first one's table, and the routing. It has no members if the batch went to the shard as it is.
  std::shared_ptr<const CheckedBatch> batch;
  Routes members;
};

std::shared_ptr<Routing> NewRouting(const Session& session, Workspace& workspace);

// What a route's shards are sent: its distinct ids if it goes by rows.
Divisible DivisibleOf(const Route& route, const Session& session, Split& split);

// Begins each feature's route with a checked copy of its input.
absl::StatusOr<Routes> CheckFeatures(const Session& session, std::span<const Feature> features,
                                     Workspace& workspace, wire::Work& work);
// Completes such routes. `dtypes` are those of their outputs, on which the cheaper way depends.
absl::Status ChooseRoutes(const Session& session, const Routes& routes,
                          std::span<const DType> dtypes, wire::Work& work);
// The last part of that, which has to be done again after a resize.
absl::Status DivideRoutes(const Session& session, const Routes& routes, wire::Work& work);

// The type in which values of type `dtype` travel.
DType OnTheWire(DType dtype, const FleetOptions& options);

// INVALID_ARGUMENT unless the matrix is rows x cols, with data that is aligned to an element.
absl::Status CheckMatrix(const ConstMatrixView& matrix, int64_t rows, int64_t cols,
                         const char* what);
// That, and its rows are contiguous and apart.
absl::Status CheckOutput(const MatrixView& output, int64_t rows, int64_t cols);

}  // namespace embedshard::client
