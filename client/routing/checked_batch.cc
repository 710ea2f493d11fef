#include "client/routing/checked_batch.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "client/transport/fork.h"
#include "kernels/check.h"
#include "table/checks.h"

namespace embedshard::client {
namespace {

// A batch of one key is one feature, whose table an error can name.
absl::Status InBatch(const PackingState& packing, const absl::Status& status) {
  return packing.keys == 1 ? InFeature(packing.features[0].table.name(), 0, status) : status;
}

absl::Status CheckShape(const PackingState& packing, const Jagged& jagged) {
  const int64_t ids = jagged.ids.size();
  const int64_t offsets = jagged.offsets.size();
  if (std::max(ids, offsets + packing.keys) > kernels::kMaxBatchSize) {
    return absl::InvalidArgumentError(absl::StrFormat("got %d ids and %d offsets, want at most %d",
                                                      ids, offsets, kernels::kMaxBatchSize));
  }
  if (offsets == 0 && (packing.pooled || packing.keys > 1)) {
    return kernels::CheckOffsets(jagged.offsets, ids).status();
  }
  if (offsets > 0 && (offsets - 1) % packing.keys != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "got %d offsets, want one more than a multiple of the %d keys", offsets, packing.keys));
  }
  const auto weights = std::ssize(jagged.per_sample_weights);
  if (weights == 0 || weights == ids) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("got %d per_sample_weights, want one for each of %d ids", weights, ids));
}

// Gives the batch its payload, and its check the places for the copies.
absl::Status LayOut(const Session& session, const Jagged& jagged, CheckedBatch& batch) {
  const PackingState& packing = *batch.packing;
  ES_ASSIGN_OR_RETURN(const PackingState::Limits limits, packing.LimitsOn(*batch.workspace));
  kernels::JaggedCheck& check = batch.check;
  check = {
      .ids = jagged.ids,
      .offsets = jagged.offsets,
      .id_weights = jagged.per_sample_weights.empty() ? nullptr : jagged.per_sample_weights.data(),
      .keys = packing.keys,
      .bags = static_cast<int32_t>(std::max<int64_t>(jagged.offsets.size() - 1, 0) / packing.keys),
      .ids_copy = {nullptr, jagged.ids.wide() && !limits.narrow}};
  check.id_limits = limits.ids;
  batch.id_limits = limits.on_host;

  v1::PackedFeatures& message = batch.message;
  message.set_packing(packing.name);
  wire::PayloadLayout layout;
  layout.Add(check.ids_copy.wide() ? v1::INT64 : v1::INT32,
             jagged.ids.size() * (check.ids_copy.wide() ? 8 : 4), *message.mutable_ids());
  int64_t weights = 0;
  if (check.id_weights != nullptr) {
    weights = layout.Add(v1::FLOAT32, 4 * jagged.ids.size(), *message.mutable_id_weights());
  }
  // Unpooled features' offsets are copied like any, and come last so as not to be sent.
  const int64_t unpooled_size = layout.size();
  const int64_t fences = jagged.offsets.empty() ? 0 : packing.keys * (int64_t{check.bags} + 1);
  const int64_t offsets = layout.Add(v1::INT32, 4 * fences, *message.mutable_offsets());
  if (packing.pooled) message.set_bags(check.bags);
  if (!packing.pooled) message.clear_offsets();

  if (batch.goes_packed) {
    ES_ASSIGN_OR_RETURN(batch.payload,
                        session.transport().NewPayload(0, *batch.workspace, layout.size()));
  } else {
    ES_ASSIGN_OR_RETURN(batch.payload.block,
                        batch.workspace->pools().device().Borrow(layout.size()));
  }
  batch.payload.size = packing.pooled ? layout.size() : unpooled_size;
  batch.payload.checked = true;
  std::byte* const base = batch.payload.data();
  check.ids_copy = {base, check.ids_copy.wide()};
  check.offsets_copy = reinterpret_cast<int32_t*>(base + offsets);
  if (check.id_weights != nullptr) check.weights_copy = reinterpret_cast<float*>(base + weights);
  return absl::OkStatus();
}

// Finds what is wrong with a batch, by the slower checks that can say.
absl::Status Explain(const Session& session, const CheckedBatch& batch, const Jagged& jagged,
                     wire::Work& work) {
  const PackingState& packing = *batch.packing;
  std::vector<int64_t> words(jagged.offsets.size());
  ES_RETURN_IF_ERROR(
      work.backend().CopyNow(jagged.offsets.data(), words.data(), jagged.offsets.bytes()));
  const IndexView offsets = jagged.offsets.At(words.data());
  if (!offsets.empty()) {
    ES_RETURN_IF_ERROR(
        InBatch(packing, kernels::CheckOffsets(offsets, jagged.ids.size()).status()));
  }
  std::vector<Feature> features;
  for (const PackedFeature& feature : packing.features) {
    const int64_t first = int64_t{feature.key} * batch.check.bags;
    const int64_t start = offsets.empty() ? 0 : offsets[first];
    const int64_t end = offsets.empty() ? jagged.ids.size() : offsets[first + batch.check.bags];
    Input input{.ids = jagged.ids.Slice(start, end - start)};
    if (batch.check.id_weights != nullptr) {
      const int64_t fences = int64_t{batch.check.bags} + 1;
      input.offsets = {batch.check.offsets_copy + feature.key * fences, fences};
      input.pooling = Pooling::kSum;
      input.per_sample_weights = jagged.per_sample_weights.subspan(start, end - start);
    }
    features.push_back({feature.table, input});
  }
  ES_RETURN_IF_ERROR(CheckFeatures(session, features, *batch.workspace, work).status());
  return absl::InvalidArgumentError("the ids or offsets were changed while they were being read");
}

}  // namespace

absl::StatusOr<std::shared_ptr<const CheckedBatch>> CheckedBatch::Make(
    std::shared_ptr<const PackingState> state, const Jagged& jagged, Device device) {
  const PackingState& packing = *state;
  const std::shared_ptr<Session> current = packing.connection().session();
  const Session& session = *current;
  ES_RETURN_IF_ERROR(InBatch(packing, CheckShape(packing, jagged)));
  if (!jagged.per_sample_weights.empty() && packing.first_unweighted >= 0) {
    return InFeature(packing.features[packing.first_unweighted].table.name(),
                     packing.first_unweighted,
                     absl::InvalidArgumentError("per_sample_weights need sum pooling"));
  }
  std::shared_ptr<CheckedBatch> batch(new CheckedBatch{std::move(state)},
                                      DeleteUnlessForked<CheckedBatch>);
  ES_ASSIGN_OR_RETURN(batch->workspace, session.context().WorkspaceOn(device.gpu));
  batch->by_rows = jagged.by_rows;
  batch->goes_packed =
      packing.shard_can_pool && jagged.by_rows != true && session.SendsPacked(*batch->workspace);
  const auto summaries = std::make_shared<std::vector<kernels::KeySummary>>(packing.keys);
  Statistics statistics;
  {
    const Stopwatch routing(statistics.route_seconds);
    ES_RETURN_IF_ERROR(LayOut(session, jagged, *batch));
    ES_RETURN_IF_ERROR(batch->workspace->Run(device.stream, [&](wire::Work& work) {
      ES_ASSIGN_OR_RETURN(const bool passed, work.backend().CheckJagged(batch->check, *summaries));
      return passed ? absl::OkStatus() : Explain(session, *batch, jagged, work);
    }));
  }
  session.transport().Count(statistics);
  batch->summaries = summaries;
  if (packing.pooled) {
    batch->rows = batch->check.bags;
  } else {
    for (const PackedFeature& feature : packing.features)
      batch->rows += (*summaries)[feature.key].ids;
  }
  return batch;
}

std::vector<int64_t> StartsOf(const CheckedBatch& batch) {
  std::vector<int64_t> starts;
  int64_t total = 0;
  for (const kernels::KeySummary& key : *batch.summaries) {
    starts.push_back(std::exchange(total, total + key.ids));
  }
  return starts;
}

Routes CheckedBatch::BeginRoutes(const std::shared_ptr<Routing>& routing) const {
  const std::vector<int64_t> starts = StartsOf(*this);
  const int64_t fences = int64_t{check.bags} + 1;
  Routes routes;
  for (const PackedFeature& member : packing->features) {
    const kernels::KeySummary& summary = (*summaries)[member.key];
    kernels::Feature feature{.pooling = member.pooling,
                             .ids = check.ids_copy.View(starts[member.key], summary.ids)};
    if (packing->pooled) feature.offsets = {check.offsets_copy + member.key * fences, fences};
    if (packing->pooled && check.bags > 0) feature.lengths = summary.lengths;
    if (check.weights_copy != nullptr && summary.ids > 0) {
      feature.id_weights = check.weights_copy + starts[member.key];
    }
    routes.push_back(
        std::make_shared<Route>(Route{.table = member.table,
                                      .routing = routing,
                                      .feature = feature,
                                      .outputs = feature.outputs(),
                                      .asked_by_rows = by_rows,
                                      .scale_grad_by_freq = member.scale_grad_by_freq}));
  }
  return routes;
}

Routes MembersOf(const Route& packed) {
  if (!packed.members.empty()) return packed.members;
  Routes routes = packed.batch->BeginRoutes(packed.routing);
  for (uint32_t i = 0; i < routes.size(); ++i) {
    Route& route = *routes[i];
    route.split = {route.feature.pooling, nullptr, {{.feature = route.feature, .index = i}}};
  }
  return routes;
}

}  // namespace embedshard::client
