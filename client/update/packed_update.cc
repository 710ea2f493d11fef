#include "client/update/packed_update.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "client/routing/checked_batch.h"
#include "client/routing/packed_lookup.h"

namespace embedshard::client {
namespace {

bool IsPacked(const SavedFeature& feature) {
  return feature != nullptr && feature->batch != nullptr;
}

absl::Status CheckGradient(const CheckedBatch& batch, const ConstMatrixView& gradient) {
  return CheckMatrix(gradient, batch.rows, batch.packing->width, "the packed gradient");
}

absl::Status EncodeUnpacked(Session& session, std::span<const SavedFeature> features,
                            std::span<const ConstMatrixView> gradients,
                            const EncodeOptions& options, UpdateMessages& update) {
  std::vector<SavedFeature> separate;
  std::vector<ConstMatrixView> slices;
  for (size_t i = 0; i < features.size(); ++i) {
    if (!IsPacked(features[i])) {
      separate.push_back(features[i]);
      slices.push_back(gradients[i]);
      continue;
    }
    const CheckedBatch& batch = *features[i]->batch;
    ES_RETURN_IF_ERROR(CheckGradient(batch, gradients[i]));
    const Routes members = MembersOf(*features[i]);
    const std::vector<ConstMatrixView> own = CheckedBatch::Slice(gradients[i], members);
    for (size_t f = 0; f < members.size(); ++f) {
      if (batch.packing->features[f].frozen) continue;
      separate.push_back(members[f]);
      slices.push_back(own[f]);
    }
  }
  return EncodeFeatures(session, separate, slices, options, update);
}

bool MayGoWhole(const Session& session, const Route& route, const ConstMatrixView& gradient) {
  const CheckedBatch& batch = *route.batch;
  return route.members.empty() && !batch.packing->any_frozen && batch.rows > 0 &&
         route.routing->tickets[0] != 0 && !route.routing->spent &&
         route.routing->version == session.version() &&
         &batch.packing->connection().context() == &session.context() &&
         CheckGradient(batch, gradient).ok();
}

// For when the shard has forgotten the ticket. `gradient` lies in the part's payload.
absl::Status Unpack(Session& session, const SavedFeature& feature, const ConstMatrixView& gradient,
                    int ranks, Parts::ForShard& part) {
  UpdateMessages update;
  ES_RETURN_IF_ERROR(
      EncodeUnpacked(session, {&feature, 1}, {&gradient, 1}, {.ranks = ranks}, update));
  Parts::ForShard& unpacked = update.parts.shards[0];
  const v1::PackedUpdate& values = part.message.update().packed();
  SetValues({values.lr().data(), static_cast<size_t>(values.lr_size())},
            {values.gradient_scale().data(), static_cast<size_t>(values.gradient_scale_size())},
            *unpacked.message.mutable_update());
  part.message.mutable_update()->Swap(unpacked.message.mutable_update());
  part.payload = unpacked.payload;
  part.full_size = unpacked.full_size;
  return absl::OkStatus();
}

// False if the gradient is not finite, which EncodeUnpacked will say more of.
absl::StatusOr<bool> EncodeWhole(Session& session, const SavedFeature& feature,
                                 const ConstMatrixView& gradient, const EncodeOptions& options,
                                 UpdateMessages& update) {
  const CheckedBatch& batch = *feature->batch;
  Workspace& workspace = *batch.workspace;
  ES_RETURN_IF_ERROR(session.CheckSize(0, gradient.bytes(), "request to"));
  ES_RETURN_IF_ERROR(
      wire::CheckShare(session.max_update(), options.ranks,
                       {gradient.bytes() + batch.payload.size, batch.check.ids.size()}));
  const bool rows_are_dense = gradient.col_stride == 1 && gradient.row_stride >= gradient.cols &&
                              gradient.row_stride <= INT32_MAX;
  ConstMatrixView sent = gradient;
  int64_t bytes = ((sent.rows - 1) * sent.row_stride + sent.cols) * SizeOf(sent.dtype);
  const bool lent = options.may_lend && rows_are_dense && bytes <= session.max_update().bytes &&
                    session.transport().HandsOver(workspace);
  Parts::ForShard part;
  if (lent) {
    part.payload = {CallersMemory(sent.data, bytes, workspace), bytes};
  } else {
    bytes = gradient.bytes();
    ES_ASSIGN_OR_RETURN(part.payload, session.transport().NewPayload(0, workspace, bytes));
    sent = {part.payload.data(), gradient.dtype, gradient.rows, gradient.cols};
  }

  bool finite = true;
  const auto given = options.streams.find(workspace.gpu());
  const uintptr_t stream = given == options.streams.end() ? 0 : given->second;
  ES_RETURN_IF_ERROR(workspace.Run(stream, [&](wire::Work& work) -> absl::Status {
    const MatrixView to{part.payload.data(), sent.dtype, sent.rows, sent.cols};
    if (!lent) {
      ES_RETURN_IF_ERROR(rows_are_dense && gradient.row_stride == gradient.cols
                             ? work.backend().Copy(gradient.data, to.data, bytes)
                             : work.backend().CopyRows({{{gradient, to}}}));
    }
    if (options.known_finite) return absl::OkStatus();
    ES_ASSIGN_OR_RETURN(const auto verdicts,
                        work.backend().Check({{kernels::FiniteCheck{gradient, "gradient"}}}));
    finite = verdicts[0].status.ok();
    return absl::OkStatus();
  }));
  if (!finite || feature->routing->spent.exchange(true)) return false;

  part.payload.checked = true;
  v1::UpdateRequest& message = *part.message.mutable_update();
  message.mutable_packed()->set_ticket(feature->routing->tickets[0]);
  message.mutable_packed()->set_row_stride(sent.row_stride);
  wire::PayloadLayout().Add(wire::Encode(sent.dtype), bytes, *message.add_gradients());
  update.tables = {batch.packing, &batch.packing->tables};
  update.parts = {
      .session = session.shared_from_this(),
      .workspace = &workspace,
      .lent = lent,
      .stream = lent && options.in_stream_order ? std::optional(stream) : std::nullopt,
      .unpack = std::bind_front(Unpack, std::ref(session), feature, sent, options.ranks),
      .encode_again = [feature, sent, ranks = options.ranks, block = part.payload.block](
                          Session& next, UpdateMessages& again) {
        return EncodeUnpacked(next, {&feature, 1}, {&sent, 1}, {.ranks = ranks}, again);
      }};
  update.parts.shards.push_back(std::move(part));
  return true;
}

}  // namespace

absl::Status EncodeUpdate(Session& session, std::span<const SavedFeature> features,
                          std::span<const ConstMatrixView> gradients, const EncodeOptions& options,
                          UpdateMessages& update) {
  ES_RETURN_IF_ERROR(CheckCounts(features.size(), gradients.size(), "gradients"));
  if (std::ranges::none_of(features, IsPacked)) {
    return EncodeFeatures(session, features, gradients, options, update);
  }
  if (features.size() == 1 && MayGoWhole(session, *features[0], gradients[0])) {
    Statistics statistics;
    std::optional<Stopwatch> routing(statistics.route_seconds);
    ES_ASSIGN_OR_RETURN(const bool whole,
                        EncodeWhole(session, features[0], gradients[0], options, update));
    routing.reset();
    session.transport().Count(statistics);
    if (whole) return absl::OkStatus();
  }
  return EncodeUnpacked(session, features, gradients, options, update);
}

}  // namespace embedshard::client
