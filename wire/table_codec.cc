#include "wire/table_codec.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "table/checks.h"
#include "table/optimizers.h"
#include "wire/tensor_codec.h"

namespace embedshard::wire {
namespace {

// These enums have the same numbers in memory as on the wire.
template <typename Ours, typename Theirs>
constexpr bool Same(Ours ours, Theirs theirs) {
  return static_cast<int>(ours) == static_cast<int>(theirs);
}
static_assert(Same(Optimizer::Kind::kRowwiseAdagrad, v1::Optimizer::ROWWISE_ADAGRAD) &&
              Same(Optimizer::Kind::kAdagrad, v1::Optimizer::ADAGRAD) &&
              Same(Optimizer::Kind::kSgd, v1::Optimizer::SGD) &&
              Same(Optimizer::Kind::kAdam, v1::Optimizer::ADAM) &&
              Same(Optimizer::Kind::kFtrl, v1::Optimizer::FTRL));
static_assert(Same(Optimizer::Decay::kNone, v1::Optimizer::NONE) &&
              Same(Optimizer::Decay::kL2, v1::Optimizer::L2) &&
              Same(Optimizer::Decay::kDecoupled, v1::Optimizer::DECOUPLED));
static_assert(Same(Sharding::kAuto, v1::TableDefinition::AUTO) &&
              Same(Sharding::kRows, v1::TableDefinition::ROWS) &&
              Same(Sharding::kTable, v1::TableDefinition::TABLE));
static_assert(Same(WhenFull::kRefuse, v1::Keys::REFUSE) &&
              Same(WhenFull::kEvictLeastRecent, v1::Keys::EVICT_LEAST_RECENT) &&
              Same(WhenFull::kEvictLeastFrequent, v1::Keys::EVICT_LEAST_FREQUENT));
static_assert(Same(RowField::kWeights, v1::WEIGHTS) &&
              Same(RowField::kAccumulator, v1::ACCUMULATOR) &&
              Same(RowField::kExpAvg, v1::EXP_AVG) && Same(RowField::kExpAvgSq, v1::EXP_AVG_SQ) &&
              Same(RowField::kLinear, v1::LINEAR));

template <typename Enum>
absl::StatusOr<Enum> DecodeEnum(int value, int last, const char* what) {
  if (value >= 0 && value <= last) return static_cast<Enum>(value);
  return absl::InvalidArgumentError(absl::StrFormat("%s is %d, want 0 to %d", what, value, last));
}

void EncodeOptimizer(const Optimizer& optimizer, v1::Optimizer& message) {
  message.set_kind(static_cast<v1::Optimizer::Kind>(optimizer.kind));
  message.set_lr(optimizer.lr);
  message.set_eps(optimizer.eps);
  message.set_initial_accumulator(optimizer.initial_accumulator);
  message.set_weight_decay(optimizer.weight_decay);
  message.set_weight_decay_mode(static_cast<v1::Optimizer::Decay>(optimizer.weight_decay_mode));
  message.set_max_norm(optimizer.max_norm);
  message.set_beta1(optimizer.beta1);
  message.set_beta2(optimizer.beta2);
  message.set_l1(optimizer.l1);
  message.set_l2(optimizer.l2);
  // FTRL is the one kind whose default is not 0.
  if (optimizer.beta != 0 || optimizer.kind == Optimizer::Kind::kFtrl)
    message.set_beta(optimizer.beta);
}

absl::StatusOr<Optimizer> DecodeOptimizer(const v1::Optimizer& message) {
  ES_ASSIGN_OR_RETURN(
      const auto kind,
      DecodeEnum<Optimizer::Kind>(message.kind(), v1::Optimizer::Kind_MAX, "optimizer.kind"));
  Optimizer optimizer = KindOf(kind).defaults;
  if (message.has_lr()) optimizer.lr = message.lr();
  if (message.has_eps()) optimizer.eps = message.eps();
  if (message.has_beta1()) optimizer.beta1 = message.beta1();
  if (message.has_beta2()) optimizer.beta2 = message.beta2();
  if (message.has_beta()) optimizer.beta = message.beta();
  optimizer.initial_accumulator = message.initial_accumulator();
  optimizer.weight_decay = message.weight_decay();
  optimizer.max_norm = message.max_norm();
  optimizer.l1 = message.l1();
  optimizer.l2 = message.l2();
  ES_ASSIGN_OR_RETURN(
      optimizer.weight_decay_mode,
      DecodeEnum<Optimizer::Decay>(message.weight_decay_mode(), v1::Optimizer::Decay_MAX,
                                   "optimizer.weight_decay_mode"));
  return optimizer;
}

void EncodeInitializer(const Initializer& init, v1::Initializer& message) {
  if (init.kind == Initializer::Kind::kConstant) {
    message.set_constant(init.first);
  } else if (init.kind == Initializer::Kind::kUniform) {
    message.mutable_uniform()->set_low(init.first);
    message.mutable_uniform()->set_high(init.second);
  } else {
    message.mutable_normal()->set_mean(init.first);
    message.mutable_normal()->set_stddev(init.second);
  }
}

Initializer DecodeInitializer(const v1::Initializer& message) {
  if (message.has_constant()) return Initializer::Constant(message.constant());
  if (message.has_uniform()) {
    return Initializer::Uniform(message.uniform().low(), message.uniform().high());
  }
  if (message.has_normal()) {
    return Initializer::Normal(message.normal().mean(), message.normal().stddev());
  }
  return {};
}

absl::Status DecodeEnums(const v1::TableDefinition& message, TableDefinition& definition) {
  ES_ASSIGN_OR_RETURN(definition.optimizer, DecodeOptimizer(message.optimizer()));
  ES_ASSIGN_OR_RETURN(definition.dtype, DecodeDType(message.dtype(), "dtype"));
  ES_ASSIGN_OR_RETURN(
      definition.sharding,
      DecodeEnum<Sharding>(message.sharding(), v1::TableDefinition::Sharding_MAX, "sharding"));
  if (!message.has_keys()) return absl::OkStatus();
  const v1::Keys& keys = message.keys();
  ES_ASSIGN_OR_RETURN(const auto when_full,
                      DecodeEnum<WhenFull>(keys.when_full(), v1::Keys::WhenFull_MAX, "when_full"));
  definition.keys = {keys.capacity(), when_full, keys.admit_after() != 0 ? keys.admit_after() : 1,
                     keys.time_to_live(), keys.unknown_as_zeros()};
  return absl::OkStatus();
}

}  // namespace

v1::TableDefinition Encode(const TableDefinition& definition) {
  v1::TableDefinition message;
  message.set_name(definition.name);
  message.set_rows(definition.rows);
  message.set_dim(definition.dim);
  EncodeOptimizer(definition.optimizer, *message.mutable_optimizer());
  message.set_dtype(Encode(definition.dtype));
  if (definition.padding_id) message.set_padding_id(*definition.padding_id);
  message.set_sharding(static_cast<v1::TableDefinition::Sharding>(definition.sharding));
  EncodeInitializer(definition.init, *message.mutable_init());
  message.set_seed(definition.seed);
  if (definition.gpu_budget_bytes) message.set_gpu_budget_bytes(*definition.gpu_budget_bytes);
  if (definition.keys) {
    v1::Keys& keys = *message.mutable_keys();
    keys.set_capacity(definition.keys->capacity);
    keys.set_when_full(static_cast<v1::Keys::WhenFull>(definition.keys->when_full));
    keys.set_admit_after(definition.keys->admit_after);
    keys.set_time_to_live(definition.keys->time_to_live);
    keys.set_unknown_as_zeros(definition.keys->unknown_as_zeros);
  }
  return message;
}

absl::StatusOr<TableDefinition> Decode(const v1::TableDefinition& message) {
  TableDefinition definition{.name = message.name(),
                             .rows = message.rows(),
                             .dim = message.dim(),
                             .init = DecodeInitializer(message.init()),
                             .seed = message.seed()};
  if (message.has_padding_id()) definition.padding_id = message.padding_id();
  if (message.has_gpu_budget_bytes()) definition.gpu_budget_bytes = message.gpu_budget_bytes();
  ES_RETURN_IF_ERROR(InTable(definition.name, DecodeEnums(message, definition)));
  ES_RETURN_IF_ERROR(CheckDefinition(definition));
  return definition;
}

v1::TableLayout Encode(const TableLayout& layout) {
  v1::TableLayout message;
  message.mutable_owners()->Add(layout.owners.begin(), layout.owners.end());
  message.set_reason(layout.reason);
  return message;
}

absl::StatusOr<TableLayout> Decode(const v1::TableLayout& message,
                                   const TableDefinition& definition, int32_t shard_count) {
  constexpr size_t kLongestReason = 1024;
  if (message.owners().empty()) return TableLayout::Of(definition, shard_count);
  TableLayout layout{{message.owners_size(), definition.keys.has_value()},
                     {message.owners().begin(), message.owners().end()},
                     message.reason()};
  const auto [lowest, highest] = std::ranges::minmax(layout.owners);
  if (lowest < 0 || highest >= shard_count || layout.partitions() > kMostPartitions ||
      layout.reason.size() > kLongestReason) {
    return InTable(
        definition.name,
        absl::InvalidArgumentError(absl::StrFormat(
            "its layout has %d partitions on shards %d to %d, and a reason of %d bytes; want at "
            "most %d on shards 0 to %d, and at most %d bytes",
            layout.partitions(), lowest, highest, layout.reason.size(), kMostPartitions,
            shard_count - 1, kLongestReason)));
  }
  if (layout.reason.empty() && !layout.IsFixed(definition, shard_count)) {
    layout.reason = "as its client asked";
  }
  return layout;
}

v1::RowField Encode(RowField field) { return static_cast<v1::RowField>(field); }

absl::StatusOr<RowField> Decode(v1::RowField field) {
  return DecodeEnum<RowField>(field, v1::RowField_MAX, "field");
}

}  // namespace embedshard::wire
