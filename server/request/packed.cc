#include "server/request/packed.h"

#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/check.h"
#include "server/request/validator.h"
#include "table/checks.h"
#include "wire/limits.h"
#include "wire/packed.h"

namespace embedshard::server {
namespace {

struct Arrays {
  IndexView ids;
  IndexView offsets;
  const float* weights = nullptr;
  std::vector<int64_t> starts;  // Of each key's ids.
};

absl::StatusOr<Arrays> ViewArrays(const v1::PackedFeatures& message, const Packing& packing,
                                  wire::PayloadReader& reader) {
  Arrays arrays;
  ES_ASSIGN_OR_RETURN(arrays.ids, reader.Indices(message.ids(), "ids"));
  ES_ASSIGN_OR_RETURN(arrays.offsets, reader.Indices(message.offsets(), "offsets"));
  const int64_t keys = message.id_counts_size();
  int64_t total = 0;
  bool negative = false;
  arrays.starts.reserve(keys);
  for (const int32_t count : message.id_counts()) {
    arrays.starts.push_back(std::exchange(total, total + count));
    negative |= count < 0;
  }
  if (keys < packing.least_keys || negative || total != arrays.ids.size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("got %d id_counts that add up to %d; want at least %d, none negative, that "
                        "add up to the %d "
                        "ids",
                        keys, total, packing.least_keys, arrays.ids.size()));
  }
  const int64_t offsets = packing.pooled ? keys * (int64_t{message.bags()} + 1) : 0;
  if (message.bags() < 0 || arrays.offsets.size() != offsets) {
    return absl::InvalidArgumentError(
        absl::StrFormat("got %d offsets for %d keys of %d bags, want %d", arrays.offsets.size(),
                        keys, message.bags(), offsets));
  }
  if (!message.has_id_weights()) return arrays;
  if (!packing.all_sums || message.id_weights().dtype() != v1::FLOAT32) {
    return absl::InvalidArgumentError("id_weights must be FLOAT32, and need SUM pooling");
  }
  ES_ASSIGN_OR_RETURN(const ConstMatrixView weights,
                      reader.Matrix(message.id_weights(), total, 1, "id_weights"));
  arrays.weights = static_cast<const float*>(weights.data);
  return arrays;
}

int64_t DimOf(const kernels::Feature& feature, const Op& op) {
  return op.tables[feature.table]->definition().dim;
}

template <typename View>
std::vector<View> Slice(const View& whole, const Op& op) {
  wire::PackedSlicer slicer(whole);
  std::vector<View> slices;
  slices.reserve(op.features.size());
  for (const kernels::Feature& feature : op.features) {
    slices.push_back(slicer.Next(feature, DimOf(feature, op)));
  }
  return slices;
}

// Of a packed op's output, or its gradient.
MatrixView ShapeOf(const Op& op) {
  int64_t rows = 0;
  int64_t cols = 0;
  for (const kernels::Feature& feature : op.features) {
    const bool pooled = feature.pooling != Pooling::kNone;
    rows = feature.outputs() + (pooled ? 0 : rows);
    cols = DimOf(feature, op) + (pooled ? cols : 0);
  }
  return {.rows = rows, .cols = cols};
}

absl::Status ReadValues(const v1::PackedUpdate& message, UpdateOp& op) {
  const auto tables = static_cast<int>(op.tables.size());
  const auto& rates = message.lr();
  const auto& scales = message.gradient_scale();
  if ((!rates.empty() && rates.size() != tables) || (!scales.empty() && scales.size() != tables)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "got %d of lr and %d of gradient_scale, want none or one for each of %d tables",
        rates.size(), scales.size(), tables));
  }
  op.learning_rates.resize(tables);
  op.gradient_scales.resize(tables);
  for (int i = 0; i < tables; ++i) {
    const TableDefinition& table = op.tables[i]->definition();
    op.learning_rates[i] = rates.empty() ? table.optimizer.lr : rates[i];
    op.gradient_scales[i] = scales.empty() ? 1 : scales[i];
    absl::Status status = CheckLearningRate(op.learning_rates[i]);
    if (status.ok()) status = CheckGradientScale(op.gradient_scales[i]);
    if (!status.ok()) return InTable(table.name, status);
  }
  return absl::OkStatus();
}

absl::StatusOr<ConstMatrixView> ViewGradient(const v1::UpdateRequest& request, const Op& op,
                                             const wire::Payload& payload) {
  ConstMatrixView gradient = ShapeOf(op);
  const int64_t stride = request.packed().row_stride();
  if (stride != 0 && (stride < gradient.cols || stride > INT32_MAX)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("row_stride is %d, want %d to %d", stride, gradient.cols, INT32_MAX));
  }
  if (stride != 0) gradient.row_stride = stride;
  const int64_t elements =
      gradient.rows == 0 ? 0 : (gradient.rows - 1) * gradient.row_stride + gradient.cols;
  ES_ASSIGN_OR_RETURN(
      const ConstMatrixView values,
      wire::PayloadReader(payload).Matrix(request.gradients(0), 1, elements, "gradient"));
  gradient.data = values.data;
  gradient.dtype = values.dtype;
  return gradient;
}

absl::StatusOr<std::vector<kernels::Verdict>> CheckFinite(std::span<const ConstMatrixView> matrices,
                                                          const wire::Payload& payload,
                                                          Shard& shard, Timing& timing) {
  std::vector<kernels::ArrayCheck> checks;
  for (const ConstMatrixView& matrix : matrices) {
    checks.emplace_back(kernels::FiniteCheck{matrix, "gradient"});
  }
  return RunChecks(checks, payload, shard, timing);
}

// True if the client has checked the ids against tables that are no larger than the shard's.
bool CheckHolds(const wire::Handover& handover, const Packing& packing) {
  if (handover.summaries == nullptr || handover.id_limits == nullptr) return false;
  return std::ranges::all_of(packing.features, [&](const auto& feature) {
    const TableDefinition& table = packing.tables[feature.table]->definition();
    const int64_t limit = (*handover.id_limits)[feature.key];
    return table.keys ? limit == kernels::kAnyId : limit != kernels::kAnyId && limit <= table.rows;
  });
}

// Looks at each feature by itself only if the whole has failed.
absl::Status CheckGradient(const ConstMatrixView& whole, const UpdateOp& op,
                           const wire::Payload& payload, Shard& shard, Timing& timing) {
  ES_ASSIGN_OR_RETURN(const auto all, CheckFinite({&whole, 1}, payload, shard, timing));
  if (all[0].status.ok()) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(const auto each, CheckFinite(op.gradients, payload, shard, timing));
  for (size_t f = 0; f < each.size(); ++f) {
    if (each[f].status.ok()) continue;
    TablePartition& table = *op.tables[op.features[f].table];
    ++table.counters().non_finite_updates;
    return InFeature(table.name(), f, each[f].status);
  }
  return all[0].status;
}

}  // namespace

absl::StatusOr<LookupOp> DecodePacked(const v1::LookupRequest& request,
                                      const wire::Payload& payload, const wire::Handover* handover,
                                      Packings& packings, Shard& shard, Timing& timing) {
  if (!request.tables().empty() || !request.features().empty()) {
    return absl::InvalidArgumentError("got tables or features as well as `packed`");
  }
  const v1::PackedFeatures& message = request.packed();
  ES_ASSIGN_OR_RETURN(const std::shared_ptr<const Packing> packing, packings.Get(message));
  LookupOp op;
  op.packed = packing->drops;
  op.tables = packing->tables;
  op.features.reserve(packing->features.size());
  Validator validator(op, payload, shard);
  ES_ASSIGN_OR_RETURN(const Arrays arrays, ViewArrays(message, *packing, validator.reader()));
  const bool checked = payload.checked && handover != nullptr && CheckHolds(*handover, *packing);
  const int64_t fences = int64_t{message.bags()} + 1;
  for (const auto& [table, key, pooling, dim] : packing->features) {
    kernels::Feature feature{.table = table,
                             .pooling = pooling,
                             .ids = arrays.ids.Slice(arrays.starts[key], message.id_counts(key))};
    if (feature.ids.empty()) feature.ids = feature.ids.At(nullptr);
    if (packing->pooled) feature.offsets = arrays.offsets.Slice(key * fences, fences);
    if (arrays.weights != nullptr && !feature.ids.empty()) {
      feature.id_weights = arrays.weights + arrays.starts[key];
    }
    if (checked) {
      if (packing->pooled && message.bags() > 0)
        feature.lengths = (*handover->summaries)[key].lengths;
      op.features.push_back(feature);
    } else if (const absl::Status added = validator.AddFeature(feature); !added.ok()) {
      return InFeature(op.tables[table]->name(), op.features.size(), added);
    }
  }
  MatrixView& output = op.outputs.emplace_back(ShapeOf(op));
  ES_ASSIGN_OR_RETURN(output.dtype, wire::DecodeDType(message.output_dtype(), "the output"));
  ES_RETURN_IF_ERROR(CheckReplyBytes(shard.limits(), output.bytes() + wire::kTensorOverheadBytes));
  if (checked) {
    op.memory.push_back(payload.block);
  } else {
    ES_RETURN_IF_ERROR(validator.Finish(/*name_features=*/true, timing));
  }
  return op;
}

void UnpackOutput(LookupOp& op) { op.outputs = Slice(op.outputs[0], op); }

absl::StatusOr<UpdateOp> DecodePacked(const v1::UpdateRequest& request,
                                      const wire::Payload& payload, Tickets& tickets, Shard& shard,
                                      Timing& timing) {
  if (!request.tables().empty() || !request.features().empty() || request.gradients_size() != 1) {
    return absl::InvalidArgumentError("with `packed`, want one gradient and no tables or features");
  }
  std::optional<Op> lookup = tickets.Take(request.packed().ticket());
  if (!lookup) return absl::OutOfRangeError("the ticket is unknown; send the ids instead");
  if (!lookup->packed) return absl::InvalidArgumentError("the ticket's lookup was not packed");
  if (*lookup->packed != shard.drops()) {
    return absl::OutOfRangeError("a table has been dropped since the lookup; send the ids instead");
  }
  UpdateOp op;
  static_cast<Op&>(op) = *std::move(lookup);
  op.runs = {{op.name, op.batch, 0, static_cast<int32_t>(op.features.size())}};
  ES_RETURN_IF_ERROR(ReadValues(request.packed(), op));
  ES_ASSIGN_OR_RETURN(const ConstMatrixView gradient, ViewGradient(request, op, payload));
  op.gradients = Slice(gradient, op);
  op.memory.push_back(payload.block);
  if (!payload.checked) ES_RETURN_IF_ERROR(CheckGradient(gradient, op, payload, shard, timing));
  return op;
}

}  // namespace embedshard::server
