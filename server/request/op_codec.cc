#include "server/request/op_codec.h"

#include "base/status_macros.h"
#include "wire/table_codec.h"

namespace embedshard::server {

void OpEncoder::Add(IndexView indices, v1::Tensor& tensor) {
  const int64_t offset = layout_.AddIndices(indices, tensor);
  if (!indices.empty()) blocks_.push_back({indices.data(), tensor.size(), offset});
}

void OpEncoder::Add(const ConstMatrixView& matrix, IndexView rows, v1::Tensor& tensor) {
  const ConstMatrixView shape{nullptr, matrix.dtype, rows.empty() ? matrix.rows : rows.size(),
                              matrix.cols};
  const int64_t offset = layout_.AddMatrix(shape, tensor);
  if (tensor.size() > 0) matrices_.push_back({matrix, rows, offset});
}

void OpEncoder::Add(const kernels::Feature& feature, v1::Feature& message) {
  Add(feature.ids, *message.mutable_ids());
  if (feature.pooling == Pooling::kNone) return;
  message.set_pooling(feature.pooling == Pooling::kSum ? v1::Feature::SUM : v1::Feature::MEAN);
  Add(feature.offsets, *message.mutable_offsets());
  if (feature.id_weights != nullptr) {
    Add({feature.id_weights, DType::kFloat32, feature.ids.size(), 1}, {},
        *message.mutable_id_weights());
  } else if (feature.mean_counts != nullptr) {
    Add(IndexView(feature.mean_counts, feature.outputs()), *message.mutable_mean_counts());
  }
}

void OpEncoder::Add(const UpdateOp& op, v1::UpdateRequest& request) {
  std::vector<int> places;  // Of each partition's table.
  for (size_t i = 0; i < op.tables.size(); ++i) {
    const bool same = i > 0 && op.tables[i]->name() == op.tables[i - 1]->name();
    places.push_back(request.tables_size() - (same ? 1 : 0));
    if (same) continue;
    v1::TableStep& step = *request.add_tables();
    *step.mutable_table() = RefOf(*op.tables[i]);
    step.set_lr(op.learning_rates[i]);
    step.set_gradient_scale(op.gradient_scales[i]);
  }
  for (size_t i = 0; i < op.features.size(); ++i) {
    v1::Feature& message = *request.add_features();
    message.set_table(places[op.features[i].table]);
    message.set_partition(op.tables[op.features[i].table]->partition());
    Add(op.features[i], message);
    Add(op.gradients[i], {}, *request.add_gradients());
  }
}

void OpEncoder::Add(const RowsOp& op, v1::WriteRowsRequest& request) {
  *request.mutable_table() = RefOf(*op.tables[0]);
  Add(op.features[0].ids, *request.mutable_ids());
  if (op.make_room_after) request.set_make_room_after(*op.make_room_after);
  for (const auto& [field, values] : op.fields) {
    v1::RowValues& message = *request.add_fields();
    message.set_field(wire::Encode(field));
    Add(values, op.places, *message.mutable_values());
  }
}

absl::StatusOr<wire::Payload> OpEncoder::Gather(Shard& shard) const {
  if (layout_.size() == 0) return wire::Payload();
  ES_ASSIGN_OR_RETURN(wire::Payload payload, shard.pools().NewPayload(layout_.size()));
  std::vector<kernels::BlockCopy> blocks;
  std::vector<kernels::RowCopy> rows;
  blocks.reserve(blocks_.size());
  for (const auto& [from, bytes, offset] : blocks_) {
    blocks.push_back({from, payload.data() + offset, bytes});
  }
  for (const auto& [from, picked, offset] : matrices_) {
    const int64_t count = picked.empty() ? from.rows : picked.size();
    rows.push_back({from, {payload.data() + offset, from.dtype, count, from.cols}, picked});
  }
  Timing timing;
  ES_RETURN_IF_ERROR(shard.Hold({}, timing, [&](wire::Work& work) {
    ES_RETURN_IF_ERROR(work.backend().CopyBlocks(blocks));
    return work.backend().CopyRows(rows);
  }));
  return payload;
}

}  // namespace embedshard::server
