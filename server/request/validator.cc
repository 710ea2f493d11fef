#include "server/request/validator.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/check.h"
#include "table/checks.h"

namespace embedshard::server {
namespace {

absl::Status ViewFactors(const v1::Feature& message, wire::PayloadReader& reader,
                         kernels::Feature& feature) {
  if (message.has_id_weights()) {
    if (feature.pooling != Pooling::kSum || message.id_weights().dtype() != v1::FLOAT32) {
      return absl::InvalidArgumentError("id_weights must be FLOAT32, and need SUM pooling");
    }
    ES_ASSIGN_OR_RETURN(const ConstMatrixView weights,
                        reader.Matrix(message.id_weights(), feature.ids.size(), 1, "id_weights"));
    feature.id_weights = static_cast<const float*>(weights.data);
  }
  if (!message.has_mean_counts()) return absl::OkStatus();
  if (feature.pooling != Pooling::kMean || message.mean_counts().dtype() != v1::INT32) {
    return absl::InvalidArgumentError("mean_counts must be INT32, and need MEAN pooling");
  }
  ES_ASSIGN_OR_RETURN(const IndexView counts, reader.Indices(message.mean_counts(), "mean_counts"));
  if (counts.size() != feature.outputs()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "got %d mean_counts, want one for each of %d bags", counts.size(), feature.outputs()));
  }
  feature.mean_counts = static_cast<const int32_t*>(counts.data());
  return absl::OkStatus();
}

// Replaces each of a feature's arrays that it has with move(address, bytes).
template <typename Move>
void MoveArrays(kernels::Feature& feature, Move move) {
  const auto moved = [&]<typename T>(const T* data, size_t bytes) {
    if (data == nullptr) return data;
    const void* const to =
        move(static_cast<const std::byte*>(static_cast<const void*>(data)), bytes);
    return static_cast<const T*>(to);
  };
  feature.ids = feature.ids.At(moved(feature.ids.data(), feature.ids.bytes()));
  feature.offsets = feature.offsets.At(moved(feature.offsets.data(), feature.offsets.bytes()));
  feature.id_weights = moved(feature.id_weights, feature.ids.size() * sizeof(float));
  feature.mean_counts = moved(feature.mean_counts, feature.outputs() * sizeof(int32_t));
}

kernels::IdCheck CheckOf(IndexView ids, const TablePartition& table, IdForm form) {
  const kernels::Placement placement = table.placement();
  if (form == IdForm::kRows && !placement.keyed) return {ids, table.local_rows()};
  const bool renumbers = placement.partitions > 1 && !placement.keyed;
  return {ids,
          table.definition().rows,
          placement,
          table.partition(),
          {renumbers ? const_cast<void*>(ids.data()) : nullptr, ids.wide()}};
}

}  // namespace

absl::StatusOr<Pooling> DecodePooling(v1::Feature::Pooling pooling) {
  if (pooling == v1::Feature::NONE) return Pooling::kNone;
  if (pooling == v1::Feature::SUM) return Pooling::kSum;
  if (pooling == v1::Feature::MEAN) return Pooling::kMean;
  return absl::InvalidArgumentError(
      absl::StrFormat("pooling is %d, want NONE, SUM or MEAN", static_cast<int>(pooling)));
}

absl::StatusOr<std::vector<kernels::Verdict>> RunChecks(std::span<const kernels::ArrayCheck> checks,
                                                        const wire::Payload& payload, Shard& shard,
                                                        Timing& timing) {
  if (payload.size > 0 && !payload.block->on_host) return shard.Check(checks, timing);
  const Stopwatch checking(timing.check);
  std::vector<kernels::Verdict> verdicts;
  for (const kernels::ArrayCheck& check : checks) verdicts.push_back(kernels::CheckOnHost(check));
  return verdicts;
}

absl::Status Validator::AddFeature(const v1::Feature& message, int32_t table) {
  kernels::Feature feature{.table = table};
  ES_ASSIGN_OR_RETURN(feature.pooling, DecodePooling(message.pooling()));
  ES_ASSIGN_OR_RETURN(feature.ids, reader_.Indices(message.ids(), "ids"));
  ES_ASSIGN_OR_RETURN(feature.offsets, reader_.Indices(message.offsets(), "offsets"));
  if (feature.pooling == Pooling::kNone && !feature.offsets.empty()) {
    return absl::InvalidArgumentError("got offsets with pooling NONE, want SUM or MEAN");
  }
  if (feature.pooling != Pooling::kNone && feature.offsets.empty()) {
    return kernels::CheckOffsets(feature.offsets, feature.ids.size()).status();
  }
  ES_RETURN_IF_ERROR(ViewFactors(message, reader_, feature));
  return AddFeature(feature);
}

absl::Status Validator::AddFeature(const kernels::Feature& feature) {
  ES_RETURN_IF_ERROR(RefuseStrayIds(feature));
  added_.push_back(op_.features.size());
  op_.features.push_back(feature);
  return absl::OkStatus();
}

absl::Status Validator::RefuseStrayIds(const kernels::Feature& feature) const {
  const TablePartition& table = *op_.tables[feature.table];
  if (table.has_rows() || feature.ids.empty()) return absl::OkStatus();
  int64_t first = 0;
  ES_RETURN_IF_ERROR(shard_.Watch(
      shard_.backend().CopyNow(feature.ids.data(), &first, feature.ids.Slice(0, 1).bytes())));
  if (!feature.ids.wide()) first = static_cast<int32_t>(first);
  ES_ASSIGN_OR_RETURN(const SharedTable held,
                      shard_.FindHeld(table.name(), table.instance(), table.space()));
  const int64_t id = table.placement().keyed ? first : std::max<int64_t>(first, 0);
  return absl::InvalidArgumentError(
      absl::StrFormat("ids[0] is %d, which shard %d holds; this is shard %d of %d", first,
                      held->layout.ShardOf(id), shard_.id().index, shard_.id().count));
}

absl::StatusOr<ConstMatrixView> Validator::AddGradient(const v1::Tensor& tensor) {
  const kernels::Feature& feature = op_.features.back();
  ES_ASSIGN_OR_RETURN(const ConstMatrixView gradient,
                      reader_.Matrix(tensor, feature.outputs(),
                                     op_.tables[feature.table]->definition().dim, "gradient"));
  gradients_.push_back({op_.features.size() - 1, gradient});
  return gradient;
}

// A client could change what is in a shared buffer after it has been checked. Gradients stay there:
// changing those can do no more harm than sending others.
absl::Status Validator::CopyOutIndices(Timing& timing) {
  const std::byte* begin = payload_.data() + payload_.size;
  const std::byte* end = payload_.data();
  for (const size_t f : added_) {
    MoveArrays(op_.features[f], [&](const std::byte* data, size_t bytes) {
      begin = std::min(begin, data);
      end = std::max(end, data + bytes);
      return data;
    });
  }
  if (begin >= end) return absl::OkStatus();
  const Stopwatch copying(timing.copy);
  ES_ASSIGN_OR_RETURN(const kernels::Loan copy, shard_.pools().device().Borrow(end - begin));
  ES_RETURN_IF_ERROR(shard_.Watch(shard_.backend().CopyNow(begin, copy->data(), end - begin)));
  op_.memory.push_back(copy);
  for (const size_t f : added_) {
    MoveArrays(op_.features[f], [&](const std::byte* data, size_t /*bytes*/) {
      return copy->data() + (data - begin);
    });
  }
  return absl::OkStatus();
}

absl::Status Validator::Finish(bool name_features, Timing& timing) {
  ES_RETURN_IF_ERROR(reader_.CheckDisjoint());
  const bool shared = payload_.foreign();
  if (shared) ES_RETURN_IF_ERROR(CopyOutIndices(timing));
  if (!shared || !gradients_.empty()) op_.memory.push_back(payload_.block);

  std::vector<kernels::ArrayCheck> checks;
  std::vector<size_t> features;  // Of each check.
  for (const size_t f : added_) {
    const kernels::Feature& feature = op_.features[f];
    checks.emplace_back(CheckOf(feature.ids, *op_.tables[feature.table], form_));
    if (feature.pooling != Pooling::kNone) {
      checks.emplace_back(
          kernels::OffsetCheck{feature.offsets, feature.ids.size(), feature.mean_counts});
    }
    if (feature.id_weights != nullptr) {
      checks.emplace_back(kernels::FiniteCheck{
          {feature.id_weights, DType::kFloat32, feature.ids.size(), 1}, "id_weights"});
    }
    features.resize(checks.size(), f);
  }
  const size_t first_gradient = checks.size();
  for (const auto& [f, values] : gradients_) {
    checks.emplace_back(kernels::FiniteCheck{values, "gradient"});
    features.push_back(f);
  }

  ES_ASSIGN_OR_RETURN(const auto verdicts, RunChecks(checks, payload_, shard_, timing));
  for (size_t i = 0; i < checks.size(); ++i) {
    kernels::Feature& feature = op_.features[features[i]];
    if (std::holds_alternative<kernels::OffsetCheck>(checks[i])) {
      feature.lengths = verdicts[i].lengths;
    }
    if (verdicts[i].status.ok()) continue;
    TablePartition& table = *op_.tables[feature.table];
    if (i >= first_gradient) ++table.counters().non_finite_updates;
    return name_features ? InFeature(table.name(), features[i], verdicts[i].status)
                         : InTable(table.name(), verdicts[i].status);
  }
  return absl::OkStatus();
}

}  // namespace embedshard::server
