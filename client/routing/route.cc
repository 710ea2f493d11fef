#include "client/routing/route.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "client/session/session.h"
#include "client/transport/fork.h"
#include "kernels/check.h"
#include "table/checks.h"

namespace embedshard::client {
namespace {

// A smaller batch crosses the wire sooner than its repeats are found.
constexpr int64_t kLeastBytesToSave = int64_t{256} << 10;
// Going by rows must save this share of the bytes, to pay for pooling and summing here.
constexpr double kLeastSaving = 0.1;

absl::Status CheckShape(const Input& input) {
  const std::span<const float> weights = input.per_sample_weights;
  if (input.ids.size() > kernels::kMaxBatchSize) {
    return absl::InvalidArgumentError(
        absl::StrFormat("got %d ids, want at most %d", input.ids.size(), kernels::kMaxBatchSize));
  }
  if (input.pooling == Pooling::kMax && input.scale_grad_by_freq) {
    return absl::InvalidArgumentError("scale_grad_by_freq does not work with max pooling");
  }
  if (input.pooling == Pooling::kNone && !input.offsets.empty()) {
    return absl::InvalidArgumentError("got offsets but no pooling; want sum, mean or max");
  }
  if (weights.empty()) return absl::OkStatus();
  if (input.pooling != Pooling::kSum) {
    return absl::InvalidArgumentError("per_sample_weights need sum pooling");
  }
  if (std::ssize(weights) == input.ids.size()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "got %d per_sample_weights, want one for each of %d ids", weights.size(), input.ids.size()));
}

// Sets each route's feature to a checked copy of its input, with ids as narrow as its table allows.
absl::Status CopyAndCheck(std::span<const Feature> features, const Routes& routes,
                          wire::Work& work) {
  struct Copy {
    IndexOutput ids;
    int32_t* offsets = nullptr;
    float* weights = nullptr;
  };
  std::vector<Copy> copies(features.size());
  kernels::Carving carving;
  for (size_t i = 0; i < features.size(); ++i) {
    const auto& [table, input] = features[i];
    const bool narrow = !table.definition().keys && table.definition().rows <= INT32_MAX;
    copies[i].ids = {nullptr, input.ids.wide() && !narrow};
    carving.Add(copies[i].ids, input.ids.size());
    carving.Add(copies[i].offsets, input.offsets.size());
    if (!input.per_sample_weights.empty()) carving.Add(copies[i].weights, input.ids.size());
  }
  ES_RETURN_IF_ERROR(work.Borrow(carving, &routes[0]->routing->memory));

  std::vector<kernels::BlockCopy> weight_copies;
  std::vector<kernels::ArrayCheck> checks;
  std::vector<size_t> owners;  // Of each check.
  for (size_t i = 0; i < features.size(); ++i) {
    const auto& [table, input] = features[i];
    const auto& [ids, offsets, weights] = copies[i];
    const int64_t count = input.ids.size();
    routes[i]->feature = {.pooling = input.pooling,
                          .ids = ids.View(0, count),
                          .offsets = {offsets, input.offsets.size()},
                          .id_weights = weights};
    checks.emplace_back(
        kernels::IdCheck{.ids = input.ids,
                         .id_limit = table.definition().rows,
                         .placement = {.keyed = table.definition().keys.has_value()},
                         .rows = ids});
    if (weights != nullptr) {
      weight_copies.push_back({input.per_sample_weights.data(), weights, 4 * count});
      checks.emplace_back(
          kernels::FiniteCheck{{weights, DType::kFloat32, count, 1}, "per_sample_weights"});
    }
    if (input.pooling != Pooling::kNone) {
      checks.emplace_back(kernels::OffsetCheck{input.offsets, count, nullptr, offsets});
    }
    owners.resize(checks.size(), i);
  }
  ES_RETURN_IF_ERROR(work.backend().CopyBlocks(weight_copies));
  ES_ASSIGN_OR_RETURN(const std::vector<kernels::Verdict> verdicts, work.backend().Check(checks));
  for (size_t c = 0; c < checks.size(); ++c) {
    Route& route = *routes[owners[c]];
    ES_RETURN_IF_ERROR(InFeature(route.table.name(), owners[c], verdicts[c].status));
    route.feature.lengths = verdicts[c].lengths;  // Its offsets are checked last.
    route.outputs = route.feature.outputs();
  }
  return absl::OkStatus();
}

// What a step sends both ways. The gradient is taken to be of the output's type.
int64_t PooledBytes(const Route& route, DType dtype, const Session& session) {
  const FleetOptions& options = session.options();
  const kernels::Feature& feature = route.feature;
  const int64_t partitions = session.LayoutOf(route.table.state())->partitions();
  const bool partial = partitions > 1 && feature.pooling != Pooling::kNone;
  const int64_t rows =
      partial ? std::min(feature.ids.size(), route.outputs * partitions) : route.outputs;
  const int64_t width = SizeOf(OnTheWire(partial ? DType::kFloat32 : dtype, options)) +
                        SizeOf(OnTheWire(dtype, options));
  return static_cast<int64_t>(feature.ids.bytes() + feature.offsets.bytes()) +
         rows * route.definition().dim * width;
}

int64_t BytesByRows(const Route& route, IndexView distinct, const FleetOptions& options) {
  const int64_t width = SizeOf(OnTheWire(route.definition().dtype, options)) +
                        SizeOf(OnTheWire(DType::kFloat32, options));
  return static_cast<int64_t>(distinct.bytes()) + distinct.size() * route.definition().dim * width;
}

// Sends by rows the features that must go that way, and those for which it is cheaper.
absl::Status ChooseWays(const Session& session, std::span<const DType> dtypes, const Routes& routes,
                        wire::Work& work) {
  std::vector<int64_t> pooled_bytes;
  std::vector<int64_t> totals(routes.back()->call + 1);
  for (size_t i = 0; i < routes.size(); ++i) {
    totals[routes[i]->call] +=
        pooled_bytes.emplace_back(PooledBytes(*routes[i], dtypes[i], session));
  }
  Routing& routing = *routes[0]->routing;
  const bool bytes_cost = session.BytesCost(*routing.workspace);

  std::vector<size_t> chosen;
  std::vector<kernels::Deduplication> lists;
  for (size_t i = 0; i < routes.size(); ++i) {
    Route& route = *routes[i];
    route.keeps_rows = route.asked_by_rows == true;
    route.by_rows =
        route.keeps_rows || route.scale_grad_by_freq || route.feature.pooling == Pooling::kMax;
    const bool worth_looking = bytes_cost && totals[route.call] >= kLeastBytesToSave;
    if (!route.by_rows && (route.asked_by_rows == false || !worth_looking)) continue;
    chosen.push_back(i);
    lists.push_back({.ids = route.feature.ids,
                     .unique = {nullptr, route.feature.ids.wide()},
                     .sought = MaybeId::Of(route.definition().padding_id)});
  }
  if (lists.empty()) return absl::OkStatus();

  ES_ASSIGN_OR_RETURN(const auto results, work.Pinned<kernels::DistinctCount>(lists.size()));
  kernels::Carving carving;
  for (size_t n = 0; n < lists.size(); ++n) {
    kernels::Deduplication& list = lists[n];
    Route& route = *routes[chosen[n]];
    list.result = &results[n];
    carving.Add(list.unique, list.ids.size());
    carving.Add(list.inverse, list.ids.size());
    if (route.scale_grad_by_freq) carving.Add(list.frequencies, list.ids.size());
    if (route.feature.pooling == Pooling::kMax) {
      carving.Add(route.feature.argmax, route.outputs * route.definition().dim);
    }
  }
  ES_RETURN_IF_ERROR(work.Borrow(carving, &routing.memory));
  ES_RETURN_IF_ERROR(work.backend().DeduplicateAndWait(lists, absl::OkStatus));

  for (size_t n = 0; n < lists.size(); ++n) {
    Route& route = *routes[chosen[n]];
    const IndexView distinct = lists[n].unique.View(0, results[n].count);
    route.by_rows |= static_cast<double>(BytesByRows(route, distinct, session.options())) <
                     (1 - kLeastSaving) * static_cast<double>(pooled_bytes[chosen[n]]);
    if (!route.by_rows) continue;
    route.distinct = distinct;
    route.padding_row = results[n].sought_place;
    route.feature.ids = {lists[n].inverse, lists[n].ids.size()};
    route.feature.row_frequencies = lists[n].frequencies;
  }
  return absl::OkStatus();
}

}  // namespace

std::shared_ptr<Routing> NewRouting(const Session& session, Workspace& workspace) {
  std::shared_ptr<Routing> routing(
      new Routing{.workspace = &workspace, .version = session.version()},
      DeleteUnlessForked<Routing>);
  routing->tickets.resize(session.shard_count());
  return routing;
}

absl::StatusOr<Routes> CheckFeatures(const Session& session, std::span<const Feature> features,
                                     Workspace& workspace, wire::Work& work) {
  Routes routes;
  if (features.empty()) return routes;
  const std::shared_ptr<Routing> routing = NewRouting(session, workspace);
  for (const auto& [table, input] : features) {
    ES_RETURN_IF_ERROR(InFeature(table.name(), routes.size(), CheckShape(input)));
    routes.push_back(
        std::make_shared<Route>(Route{.table = table,
                                      .routing = routing,
                                      .asked_by_rows = input.by_rows,
                                      .scale_grad_by_freq = input.scale_grad_by_freq}));
  }
  ES_RETURN_IF_ERROR(CopyAndCheck(features, routes, work));
  return routes;
}

Divisible DivisibleOf(const Route& route, const Session& session, Split& split) {
  const TableState& table = route.table.state();
  return {&table, session.LayoutOf(table),
          route.by_rows ? kernels::Feature{.ids = route.distinct} : route.feature, &split};
}

absl::Status ChooseRoutes(const Session& session, const Routes& routes,
                          std::span<const DType> dtypes, wire::Work& work) {
  if (routes.empty()) return absl::OkStatus();
  ES_RETURN_IF_ERROR(ChooseWays(session, dtypes, routes, work));
  return DivideRoutes(session, routes, work);
}

absl::Status DivideRoutes(const Session& session, const Routes& routes, wire::Work& work) {
  if (routes.empty()) return absl::OkStatus();
  Routing& routing = *routes[0]->routing;
  routing.version = session.version();
  routing.tickets.assign(session.shard_count(), 0);
  std::vector<Divisible> lists;
  for (const std::shared_ptr<Route>& route : routes)
    lists.push_back(DivisibleOf(*route, session, route->split));
  return Divide(lists, work, routing.memory);
}

DType OnTheWire(DType dtype, const FleetOptions& options) {
  return dtype == DType::kFloat32 ? options.wire_dtype.value_or(dtype) : dtype;
}

absl::Status CheckMatrix(const ConstMatrixView& matrix, int64_t rows, int64_t cols,
                         const char* what) {
  if (matrix.rows != rows || matrix.cols != cols) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is %d x %d, want %d x %d", what, matrix.rows, matrix.cols, rows, cols));
  }
  const auto address = reinterpret_cast<uintptr_t>(matrix.data);
  if (rows > 0 && (address == 0 || address % SizeOf(matrix.dtype) != 0)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is at address %#x, want memory aligned to one element", what, address));
  }
  return absl::OkStatus();
}

absl::Status CheckOutput(const MatrixView& output, int64_t rows, int64_t cols) {
  ES_RETURN_IF_ERROR(CheckMatrix(output, rows, cols, "the output"));
  if (output.col_stride != 1 || (output.rows > 1 && std::abs(output.row_stride) < output.cols)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the output has strides %d and %d, want at least %d and exactly 1",
                        output.row_stride, output.col_stride, output.cols));
  }
  return absl::OkStatus();
}

}  // namespace embedshard::client
