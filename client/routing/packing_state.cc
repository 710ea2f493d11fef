#include "client/routing/packing_state.h"

#include "absl/strings/str_format.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "client/transport/fork.h"
#include "table/checks.h"
#include "wire/limits.h"

namespace embedshard::client {

absl::StatusOr<std::shared_ptr<const PackingState>> PackingState::Make(
    std::span<const PackedFeature> features, int keys) {
  if (features.empty() || keys < std::ssize(features) || keys > wire::kMaxFeatures) {
    return absl::InvalidArgumentError(
        absl::StrFormat("got %d features and %d keys, want at least one feature, a key for each, "
                        "and at most %d keys",
                        features.size(), keys, wire::kMaxFeatures));
  }
  std::shared_ptr<PackingState> state(new PackingState, DeleteUnlessForked<PackingState>);
  state->keys = keys;
  state->name = NewRandomName();
  state->pooled = features[0].pooling != Pooling::kNone;
  state->used_keys_.resize(keys);
  for (const PackedFeature& feature : features) {
    const size_t index = state->features.size();
    state->features.push_back(feature);
    ES_ASSIGN_OR_RETURN(const uint32_t table,
                        state->tables.Add(state->connection().context(), feature.table.state()));
    ES_RETURN_IF_ERROR(InFeature(feature.table.name(), index, state->Add(feature)));
    v1::Packing::Member& member = *state->message.add_features();
    member.set_table(table);
    member.set_key(feature.key);
    if (!state->pooled) continue;
    member.set_pooling(feature.pooling == Pooling::kSum ? v1::Feature::SUM : v1::Feature::MEAN);
  }
  // It is sent only while every table is whole on the one shard, which is the fixed layout.
  for (const TableState* table : state->tables.tables()) {
    v1::TableRef& ref = *state->message.add_tables();
    ref.set_name(table->definition().name);
    ref.set_instance(table->instance);
  }
  return state;
}

absl::Status PackingState::Add(const PackedFeature& feature) {
  const TableDefinition& table = feature.table.definition();
  if (feature.key < 0 || feature.key >= keys || used_keys_[feature.key]) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "its key is %d, want one from 0 to %d that no other feature has", feature.key, keys - 1));
  }
  if (pooled != (feature.pooling != Pooling::kNone)) {
    return absl::InvalidArgumentError(
        "pooled and unpooled features cannot share an output; pack each kind by itself");
  }
  if (!pooled && width != 0 && width != table.dim) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "its dim is %d, want %d as unpooled features before it have; pack each width by itself",
        table.dim, width));
  }
  if (feature.pooling == Pooling::kMax && feature.scale_grad_by_freq) {
    return absl::InvalidArgumentError("scale_grad_by_freq does not work with max pooling");
  }
  used_keys_[feature.key] = true;
  width = table.dim + (pooled ? width : 0);

  shard_can_pool &= feature.pooling != Pooling::kMax && !feature.scale_grad_by_freq;
  any_frozen |= feature.frozen;
  if (feature.pooling != Pooling::kSum && first_unweighted < 0) {
    first_unweighted = static_cast<int>(features.size()) - 1;
  }
  return absl::OkStatus();
}

absl::StatusOr<PackingState::Limits> PackingState::LimitsOn(Workspace& workspace) const {
  const int64_t redefinitions = connection().context().redefinitions();
  const MutexLock lock(mutex_);
  Copy& copy = copies_[&workspace];
  if (copy.redefinitions == redefinitions) return copy.limits;
  std::vector<int64_t> limits(keys, kernels::kUnusedKey);
  bool narrow = true;
  for (const PackedFeature& feature : features) {
    const TableDefinition& table = feature.table.definition();
    limits[feature.key] = table.keys ? kernels::kAnyId : table.rows;
    narrow &= !table.keys && table.rows <= INT32_MAX;
  }
  const auto bytes = static_cast<int64_t>(std::span(limits).size_bytes());
  ES_ASSIGN_OR_RETURN(const kernels::Loan room, workspace.pools().device().Borrow(bytes));
  ES_RETURN_IF_ERROR(workspace.pools().backend().CopyNow(limits.data(), room->data(), bytes));
  copy.memory.push_back(room);
  copy.redefinitions = redefinitions;
  return copy.limits = {room->buffer.data<const int64_t>(), narrow,
                        std::make_shared<const std::vector<int64_t>>(std::move(limits))};
}

}  // namespace embedshard::client
