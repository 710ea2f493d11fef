#include "client/routing/lookup.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "client/routing/feature_messages.h"
#include "table/checks.h"
#include "wire/tensor_codec.h"

namespace embedshard::client {
namespace {

// The narrowest type in which a share's output can travel without changing the result.
DType ExactType(const Route& route, DType wanted) {
  const DType stored = route.definition().dtype;
  if (route.by_rows) return stored;
  if (route.split.partial_sums()) return DType::kFloat32;
  return route.split.pooling == Pooling::kNone && stored != DType::kFloat32 ? stored : wanted;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Lookup>> Lookup::Begin(Connection& connection,
                                                      std::span<const Feature> features,
                                                      std::span<const DType> dtypes, Device device,
                                                      bool save) {
  ES_RETURN_IF_ERROR(CheckCounts(features.size(), dtypes.size(), "outputs"));
  ES_ASSIGN_OR_RETURN(Workspace* const workspace, connection.context().WorkspaceOn(device.gpu));
  std::unique_ptr<Lookup> lookup(new Lookup(connection, *workspace));
  const Session& session = *lookup->session_;
  Statistics statistics;
  ES_RETURN_IF_ERROR(workspace->Run(device.stream, [&](wire::Work& work) {
    const Stopwatch routing(statistics.route_seconds);
    ES_ASSIGN_OR_RETURN(lookup->routes_, CheckFeatures(session, features, *workspace, work));
    return lookup->Prepare(dtypes, save, work);
  }));
  session.transport().Count(statistics);
  return lookup;
}

absl::Status Lookup::BeginWith(Routes routes, std::span<const DType> dtypes, bool save) {
  ES_RETURN_IF_ERROR(CheckCounts(routes.size(), dtypes.size(), "outputs"));
  routes_ = std::move(routes);
  Statistics statistics;
  ES_RETURN_IF_ERROR(workspace_.Run(std::nullopt, [&](wire::Work& work) {
    const Stopwatch routing(statistics.route_seconds);
    return Prepare(dtypes, save, work);
  }));
  session_->transport().Count(statistics);
  return absl::OkStatus();
}

absl::Status Lookup::Prepare(std::span<const DType> dtypes, bool save, wire::Work& work) {
  will_update_ = save;
  dtypes_.assign(dtypes.begin(), dtypes.end());
  ES_RETURN_IF_ERROR(ChooseRoutes(*session_, routes_, dtypes, work));
  return Encode(work);
}

absl::Status Lookup::Reroute() {
  return workspace_.Run(std::nullopt, [&](wire::Work& work) {
    ES_RETURN_IF_ERROR(DivideRoutes(*session_, routes_, work));
    return Encode(work);
  });
}

absl::Status Lookup::Encode(wire::Work& work) {
  const int shards = session_->shard_count();
  calls_.assign(shards, {});
  wire_types_.clear();
  std::vector<PayloadWriter> payloads(shards);
  std::vector<wire::PayloadLayout> layouts(shards);
  TableList tables;
  for (size_t i = 0; i < routes_.size(); ++i) {
    Route& route = *routes_[i];
    ES_ASSIGN_OR_RETURN(const uint32_t table, tables.Add(session_->context(), route.table.state()));
    const DType dtype =
        wire_types_.emplace_back(OnTheWire(ExactType(route, dtypes_[i]), session_->options()));
    for (int partition = 0; partition < std::ssize(route.split.shares); ++partition) {
      Share& share = route.split.shares[partition];
      if (share.empty()) continue;
      const int shard = route.split.layout->owners[partition];
      share.index = requests_[shard].features_size();
      v1::Feature& feature = *requests_[shard].add_features();
      feature.set_table(table);
      feature.set_partition(partition);
      feature.set_output_dtype(wire::Encode(dtype));
      payloads[shard].AddFeature(share.feature, feature, layouts[shard]);
      int64_t& reply_bytes = calls_[shard].reply_bytes;
      reply_bytes += wire::Aligned(share.rows() * route.definition().dim * SizeOf(dtype));
      absl::Status fits = session_->CheckSize(shard, reply_bytes, "reply from");
      fits.Update(session_->CheckSize(shard, layouts[shard].size(), "request to"));
      ES_RETURN_IF_ERROR(InFeature(route.table.name(), i, fits));
    }
  }

  if (will_update_) session_->context().WantTickets(requests_);
  std::vector<v1::TableRef> refs;
  for (const TableState* table : tables.tables()) refs.push_back(session_->RefOf(*table));
  std::vector<kernels::BlockCopy> copies;
  for (int shard = 0; shard < shards; ++shard) {
    v1::LookupRequest& request = requests_[shard];
    if (request.features().empty()) continue;
    request.mutable_tables()->Add(refs.begin(), refs.end());
    ShardCall& call = calls_[shard];
    call.request = &request;
    call.reply = &replies_[shard];
    ES_ASSIGN_OR_RETURN(call.payload,
                        session_->transport().NewPayload(shard, workspace_, layouts[shard].size()));
    payloads[shard].AddCopies(call.payload.data(), copies);
  }
  ES_RETURN_IF_ERROR(work.backend().CopyBlocks(copies));
  return work.backend().Wait();
}

absl::Status Lookup::CheckOutputs(std::span<const MatrixView> outputs) const {
  ES_RETURN_IF_ERROR(CheckCounts(routes_.size(), outputs.size(), "outputs"));
  for (size_t i = 0; i < routes_.size(); ++i) {
    ES_RETURN_IF_ERROR(
        InFeature(routes_[i]->table.name(), i,
                  CheckOutput(outputs[i], routes_[i]->outputs, routes_[i]->definition().dim)));
  }
  return absl::OkStatus();
}

absl::Status Lookup::Receive(std::span<ShardCall> calls) {
  for (int shard = 0; shard < session_->shard_count(); ++shard) {
    calls_[shard].reply_payload = std::move(calls[shard].reply_payload);
    if (!routes_.empty()) routes_[0]->routing->tickets[shard] = replies_[shard].ticket();
    if (replies_[shard].outputs_size() == requests_[shard].features_size()) continue;
    return absl::InternalError(
        absl::StrFormat("%s sent %d outputs for %d features", session_->transport().label(shard),
                        replies_[shard].outputs_size(), requests_[shard].features_size()));
  }
  return absl::OkStatus();
}

absl::StatusOr<ConstMatrixView> Lookup::Received(const Route& route, int partition) const {
  const Share& share = route.split.shares[partition];
  const int shard = route.split.layout->owners[partition];
  absl::StatusOr<ConstMatrixView> matrix =
      wire::PayloadReader(calls_[shard].reply_payload)
          .Matrix(replies_[shard].outputs(static_cast<int>(share.index)), share.rows(),
                  route.definition().dim, "a shard's output");
  if (!matrix.ok()) return absl::InternalError(matrix.status().message());
  return matrix;
}

// Fills each target from its shares' outputs. Partial sums are added in partition order.
absl::Status Lookup::Combine(std::span<MatrixView> targets, wire::Work& work) {
  std::vector<MatrixView> sums(targets.begin(), targets.end());
  kernels::Carving carving;
  for (size_t i = 0; i < routes_.size(); ++i) {
    if (!routes_[i]->split.partial_sums() || targets[i].dtype == DType::kFloat32) continue;
    sums[i] = {.rows = targets[i].rows, .cols = targets[i].cols};  // So as to round only once.
    carving.Add(sums[i]);
  }
  ES_RETURN_IF_ERROR(work.Borrow(carving));

  // The copies of one wave run in any order.
  size_t most = 1;
  for (const std::shared_ptr<Route>& route : routes_)
    most = std::max(most, route->split.shares.size());
  std::vector<std::vector<kernels::RowCopy>> waves(most + 2);
  for (size_t i = 0; i < routes_.size(); ++i) {
    const Split& split = routes_[i]->split;
    if (targets[i].rows == 0) continue;
    if (split.partial_sums() || std::ranges::all_of(split.shares, &Share::empty)) {
      waves[0].push_back(workspace_.Zeroing(sums[i]));
    }
    for (int partition = 0; partition < std::ssize(split.shares); ++partition) {
      if (split.shares[partition].empty()) continue;
      ES_ASSIGN_OR_RETURN(const ConstMatrixView from, Received(*routes_[i], partition));
      if (targets[i].data == nullptr) {  // Rows that one shard has sent are used where they lie.
        targets[i] = sums[i] = {const_cast<void*>(from.data), from.dtype, from.rows, from.cols};
        if (routes_[i]->keeps_rows) {
          routes_[i]->routing->memory.push_back(
              calls_[split.layout->owners[partition]].reply_payload.block);
        }
        continue;
      }
      waves[split.partial_sums() ? 1 + partition : 0].push_back(
          {.from = from,
           .to = sums[i],
           .to_rows = split.shares[partition].places,
           .add = split.partial_sums()});
    }
    if (sums[i].data != targets[i].data) waves.back().push_back({sums[i], targets[i]});
  }
  for (const std::vector<kernels::RowCopy>& wave : waves) {
    if (!wave.empty()) ES_RETURN_IF_ERROR(work.backend().CopyRows(wave));
  }
  return absl::OkStatus();
}

absl::Status Lookup::Pool(std::span<const MatrixView> rows, std::span<const MatrixView> outputs,
                          uintptr_t stream, wire::Work& work) {
  std::vector<kernels::TableView> tables;
  std::vector<kernels::Feature> features;
  std::vector<MatrixView> pooled;
  std::vector<kernels::RowCopy> zeroings;
  for (size_t i = 0; i < routes_.size(); ++i) {
    Route& route = *routes_[i];
    if (!route.by_rows) continue;
    if (route.keeps_rows) route.rows = rows[i];
    if (route.distinct.empty()) {
      zeroings.push_back(workspace_.Zeroing(outputs[i]));
      continue;
    }
    route.place_in_plan = tables.size();
    features.push_back(route.feature);
    features.back().table = static_cast<int32_t>(tables.size());
    tables.push_back(route.LocalTable(rows[i]));
    pooled.push_back(outputs[i]);
  }
  if (!zeroings.empty()) ES_RETURN_IF_ERROR(work.backend().CopyRows(zeroings));
  if (!pooled.empty()) ES_RETURN_IF_ERROR(work.backend().Lookup({tables, features}, pooled));
  Routing& routing = *routes_[0]->routing;
  routing.pooled_here = tables.size();
  if (!in_stream_order_) return absl::OkStatus();
  ES_RETURN_IF_ERROR(work.backend().Lead(stream));
  if (!will_update_ || tables.empty() || !workspace_.updates_match_lookups()) {
    return absl::OkStatus();
  }
  // This runs beside the model. A failure only leaves it to the update.
  std::shared_ptr<kernels::Plan> plan = workspace_.BorrowPlan();
  if (work.backend().MakePlan({tables, features}, *plan).ok()) routing.plan = std::move(plan);
  return absl::OkStatus();
}

absl::Status Lookup::Finish(std::span<const MatrixView> outputs, uintptr_t stream) {
  if (routes_.empty()) return absl::OkStatus();
  Statistics statistics;
  const auto finish = [&](wire::Work& work) {
    const Stopwatch combining(statistics.combine_seconds);
    std::vector<MatrixView> targets(outputs.begin(), outputs.end());
    kernels::Carving kept;
    kernels::Carving passing;
    for (size_t i = 0; i < routes_.size(); ++i) {
      const Route& route = *routes_[i];
      if (!route.by_rows) continue;
      targets[i] = {nullptr, wire_types_[i], route.distinct.size(), route.definition().dim};
      if (route.split.several_partitions()) (route.keeps_rows ? kept : passing).Add(targets[i]);
    }
    ES_RETURN_IF_ERROR(work.Borrow(kept, &routes_[0]->routing->memory));
    ES_RETURN_IF_ERROR(work.Borrow(passing));
    ES_RETURN_IF_ERROR(Combine(targets, work));
    ES_RETURN_IF_ERROR(Pool(targets, outputs, stream, work));
    if (!in_stream_order_) return work.backend().Wait();
    for (const ShardCall& call : calls_) work.Hold(call.reply_payload.block);
    for (const kernels::Loan& loan : routes_[0]->routing->memory) work.Hold(loan);
    return absl::OkStatus();
  };
  ES_RETURN_IF_ERROR(in_stream_order_ ? workspace_.Begin(stream, finish)
                                      : workspace_.Run(stream, finish));
  calls_.clear();
  session_->transport().Count(statistics);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<SavedFeature>> PrepareUpdate(Connection& connection,
                                                        std::span<const Feature> features,
                                                        Device device) {
  ES_ASSIGN_OR_RETURN(Workspace* const workspace, connection.context().WorkspaceOn(device.gpu));
  const std::shared_ptr<Session> session = connection.session();
  const std::vector<DType> dtypes(features.size(), DType::kFloat32);
  Routes routes;
  ES_RETURN_IF_ERROR(workspace->Run(device.stream, [&](wire::Work& work) {
    ES_ASSIGN_OR_RETURN(routes, CheckFeatures(*session, features, *workspace, work));
    return ChooseRoutes(*session, routes, dtypes, work);
  }));

  std::vector<SavedFeature> saved(routes.begin(), routes.end());
  for (size_t i = 0; i < features.size(); ++i) {
    if (features[i].input.pooling != Pooling::kMax) continue;
    MatrixView unused{.rows = routes[i]->outputs, .cols = routes[i]->definition().dim};
    kernels::Carving carving;
    carving.Add(unused);
    ES_ASSIGN_OR_RETURN(const kernels::Loan memory, carving.Borrow(workspace->pools().device()));
    ES_ASSIGN_OR_RETURN(const auto lookup, Lookup::Begin(connection, features.subspan(i, 1),
                                                         {&unused.dtype, 1}, device, false));
    ES_RETURN_IF_ERROR(lookup->FetchInto({&unused, 1}, device.stream));
    saved[i] = lookup->saved()[0];
  }
  return saved;
}

}  // namespace embedshard::client
