#include "client/routing/feature_messages.h"

#include "absl/strings/str_format.h"
#include "client/session/connection.h"
#include "table/checks.h"
#include "wire/limits.h"
#include "wire/tensor_codec.h"

namespace embedshard::client {

absl::Status CheckCounts(size_t features, size_t matrices, const char* what) {
  if (features > wire::kMaxFeatures) {
    return absl::InvalidArgumentError(
        absl::StrFormat("got %d features, want at most %d", features, wire::kMaxFeatures));
  }
  if (matrices != features) {
    return absl::InvalidArgumentError(
        absl::StrFormat("got %d %s, want one for each of %d features", matrices, what, features));
  }
  return absl::OkStatus();
}

absl::StatusOr<uint32_t> TableList::Add(const Context& context, const TableState& table) {
  const std::string& name = table.definition().name;
  if (&table.connection->context() != &context) {
    return InTable(name, absl::InvalidArgumentError("its handle is from another Fleet"));
  }
  const auto [entry, fresh] = indices_.try_emplace(name, tables_.size());
  if (fresh) tables_.push_back(&table);
  if (tables_[entry->second]->instance != table.instance) {
    return InTable(name, absl::NotFoundError("one of the handles is to a table that was dropped"));
  }
  return entry->second;
}

void PayloadWriter::AddIndices(IndexView indices, v1::Tensor& tensor, wire::PayloadLayout& layout) {
  const int64_t offset = layout.AddIndices(indices, tensor);
  if (!indices.empty()) arrays_.push_back({indices.data(), offset, tensor.size()});
}

void PayloadWriter::AddFeature(const kernels::Feature& feature, v1::Feature& message,
                               wire::PayloadLayout& layout) {
  AddIndices(feature.ids, *message.mutable_ids(), layout);
  if (feature.pooling == Pooling::kNone) return;
  message.set_pooling(feature.pooling == Pooling::kSum ? v1::Feature::SUM : v1::Feature::MEAN);
  AddIndices(feature.offsets, *message.mutable_offsets(), layout);
  if (feature.mean_counts != nullptr) {
    AddIndices({feature.mean_counts, feature.outputs()}, *message.mutable_mean_counts(), layout);
  }
  if (feature.id_weights != nullptr) {
    const ConstMatrixView weights{feature.id_weights, DType::kFloat32, feature.ids.size(), 1};
    arrays_.push_back(
        {weights.data, layout.AddMatrix(weights, *message.mutable_id_weights()), weights.bytes()});
  }
}

void PayloadWriter::AddCopies(std::byte* payload, std::vector<kernels::BlockCopy>& copies) const {
  for (const auto& [data, offset, bytes] : arrays_)
    copies.push_back({data, payload + offset, bytes});
}

}  // namespace embedshard::client
