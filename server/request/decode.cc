#include "server/request/decode.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/request/packed.h"
#include "server/request/validator.h"
#include "table/checks.h"
#include "wire/limits.h"
#include "wire/table_codec.h"
#include "wire/tensor_codec.h"

namespace embedshard::server {
namespace {

absl::Status CheckCounts(int tables, int features) {
  if (std::max(tables, features) <= wire::kMaxFeatures) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("got %d tables and %d features, want at most %d of each", tables, features,
                      wire::kMaxFeatures));
}

// The tickets of one update.
class Redeemed {
 public:
  Redeemed(Tickets& tickets, UpdateOp& op) : tickets_(tickets), op_(op) {}

  absl::Status AddFeature(const v1::Feature& message, int32_t table) {
    auto found = taken_.find(message.ticket());
    if (found == taken_.end()) {
      std::optional<Op> lookup = tickets_.Take(message.ticket());
      if (!lookup) return absl::OutOfRangeError("its ticket is unknown; send its ids instead");
      op_.memory.insert(op_.memory.end(), lookup->memory.begin(), lookup->memory.end());
      op_.promises.insert(op_.promises.end(), lookup->promises.begin(), lookup->promises.end());
      found = taken_.emplace(message.ticket(), *std::move(lookup)).first;
    }
    const Op& lookup = found->second;
    const size_t index = message.ticket_feature();
    if (index >= lookup.features.size()) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "ticket_feature is %d, want an index below %d", index, lookup.features.size()));
    }
    kernels::Feature feature = lookup.features[index];
    if (lookup.tables[feature.table] != op_.tables[table]) {
      return absl::OutOfRangeError("its ticket is of another table; send its ids instead");
    }
    NoteRun(lookup, static_cast<int32_t>(index));
    in_order_ += index == op_.features.size() ? 1 : 0;
    feature.table = table;
    op_.features.push_back(feature);
    return absl::OkStatus();
  }

  // If the update is exactly one lookup's features, what was worked out for that holds for it.
  void ReuseBatch() const {
    if (taken_.size() != 1 || in_order_ != op_.features.size()) return;
    const Op& lookup = taken_.begin()->second;
    if (lookup.features.size() == in_order_) op_.batch = lookup.batch;
  }

 private:
  void NoteRun(const Op& lookup, int32_t index) const {
    std::vector<FeatureRun>& runs = op_.runs;
    if (runs.empty() || runs.back().lookup != lookup.batch ||
        runs.back().first + runs.back().count != index) {
      runs.push_back({lookup.name, lookup.batch, index});
    }
    ++runs.back().count;
  }

  Tickets& tickets_;
  UpdateOp& op_;
  std::map<uint64_t, Op> taken_;
  size_t in_order_ = 0;
};

absl::Status AddUpdateFeature(const v1::Feature& message, int32_t table, const v1::Tensor& gradient,
                              Redeemed& redeemed, Validator& validator, UpdateOp& op) {
  if (message.output_dtype() != v1::DATA_TYPE_UNSPECIFIED) {
    return absl::InvalidArgumentError("output_dtype is set, but an update has no output");
  }
  ES_RETURN_IF_ERROR(message.ticket() != 0 ? redeemed.AddFeature(message, table)
                                           : validator.AddFeature(message, table));
  ES_ASSIGN_OR_RETURN(op.gradients.emplace_back(), validator.AddGradient(gradient));
  return absl::OkStatus();
}

absl::Status AddIds(const v1::Tensor& ids, Validator& validator) {
  v1::Feature feature;
  *feature.mutable_ids() = ids;
  return validator.AddFeature(feature);
}

// Adds a field to the op, with the shape in which its table stores the op's rows.
absl::Status AddField(v1::RowField message, RowsOp& op) {
  ES_ASSIGN_OR_RETURN(const RowField field, wire::Decode(message));
  ES_ASSIGN_OR_RETURN(const FieldShape shape, ShapeOf(field, op.tables[0]->definition()));
  if (std::ranges::count(op.fields, field, &RowsOp::Field::field) > 0) {
    return absl::InvalidArgumentError(absl::StrFormat("%s is in `fields` twice", NameOf(field)));
  }
  op.fields.push_back({field, {nullptr, shape.dtype, op.id_count(), shape.width}});
  return absl::OkStatus();
}

absl::Status ViewRead(const v1::ReadRowsRequest& request, const Shard& shard, Validator& validator,
                      RowsOp& op) {
  ES_RETURN_IF_ERROR(AddIds(request.ids(), validator));
  for (int i = 0; i < request.fields_size(); ++i)
    ES_RETURN_IF_ERROR(AddField(request.fields(i), op));
  for (const RowField field : FieldsOf(op.tables[0]->definition())) {
    if (request.fields().empty()) ES_RETURN_IF_ERROR(AddField(wire::Encode(field), op));
  }
  int64_t bytes = 0;
  for (const RowsOp::Field& field : op.fields) {
    bytes += field.values.bytes() + wire::kTensorOverheadBytes;
  }
  return CheckReplyBytes(shard.limits(), bytes);
}

absl::Status ViewWrite(const v1::WriteRowsRequest& request, Validator& validator, RowsOp& op) {
  ES_RETURN_IF_ERROR(AddIds(request.ids(), validator));
  if (request.has_make_room_after()) {
    op.make_room_after = request.make_room_after();
    if (request.fields().empty() && request.make_room_after() >= 0 &&
        request.make_room_after() <= Directory::kMaxSlots) {
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError(
        absl::StrFormat("make_room_after is %d, with %d fields; want 0 to %d, and no fields",
                        request.make_room_after(), request.fields_size(), Directory::kMaxSlots));
  }
  if (request.fields().empty()) return absl::InvalidArgumentError("got no fields to write");
  for (const v1::RowValues& message : request.fields()) {
    ES_RETURN_IF_ERROR(AddField(message.field(), op));
    auto& [field, values] = op.fields.back();
    ES_ASSIGN_OR_RETURN(
        const ConstMatrixView given,
        validator.reader().Matrix(message.values(), values.rows, values.cols, NameOf(field)));
    values.dtype = given.dtype;
    values.data = const_cast<void*>(given.data);
  }
  return absl::OkStatus();
}

// Writes are rare, so their own checks read a copy on the host.
absl::Status CheckWrite(const RowsOp& op, const wire::Payload& payload, Shard& shard) {
  if (op.fields.empty()) return absl::OkStatus();
  const absl::StatusOr<wire::HostBytes> host = shard.pools().Read(payload, 0, payload.size);
  ES_RETURN_IF_ERROR(shard.Watch(host.status()));
  const auto on_host = [&](const void* data) {
    if (data == nullptr) return static_cast<const char*>(nullptr);
    return host->bytes.data() + (static_cast<const std::byte*>(data) - payload.data());
  };
  const IndexView ids = op.features[0].ids;
  ES_RETURN_IF_ERROR(CheckDistinct(ids.At(on_host(ids.data()))));
  for (const auto& [field, given] : op.fields) {
    ES_RETURN_IF_ERROR(CheckValues(field,
                                   {on_host(given.data), given.dtype, given.rows, given.cols},
                                   ShapeOf(field, op.tables[0]->definition())->dtype));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<LookupOp> Decode(const v1::LookupRequest& request, const wire::Payload& payload,
                                Shard& shard, Timing& timing) {
  ES_RETURN_IF_ERROR(CheckCounts(request.tables_size(), request.features_size()));
  LookupOp op;
  NamedTables tables(shard, op);
  for (const v1::TableRef& ref : request.tables()) ES_RETURN_IF_ERROR(tables.Add(ref));
  ES_ASSIGN_OR_RETURN(const std::vector<int32_t> places, tables.Resolve(request.features()));

  Validator validator(op, payload, shard);
  int64_t reply_bytes = 0;
  for (const v1::Feature& message : request.features()) {
    const int32_t place = places[op.outputs.size()];
    const TablePartition& table = *op.tables[place];
    const auto dtype = wire::DecodeDType(message.output_dtype(), "the output");
    absl::Status status = dtype.ok() ? validator.AddFeature(message, place) : dtype.status();
    if (status.ok()) {
      const MatrixView output{nullptr, *dtype, op.features.back().outputs(),
                              table.definition().dim};
      reply_bytes += output.bytes() + wire::kTensorOverheadBytes;
      status = CheckReplyBytes(shard.limits(), reply_bytes);
      if (status.ok()) op.outputs.push_back(output);
    }
    ES_RETURN_IF_ERROR(InFeature(table.name(), op.outputs.size(), status));
  }
  ES_RETURN_IF_ERROR(validator.Finish(/*name_features=*/true, timing));
  return op;
}

absl::StatusOr<UpdateOp> Decode(const v1::UpdateRequest& request, const wire::Payload& payload,
                                Tickets& tickets, Shard& shard, Timing& timing, IdForm form) {
  if (request.has_packed()) return DecodePacked(request, payload, tickets, shard, timing);
  ES_RETURN_IF_ERROR(CheckCounts(request.tables_size(), request.features_size()));
  UpdateOp op;
  NamedTables tables(shard, op);
  for (const v1::TableStep& step : request.tables()) {
    ES_RETURN_IF_ERROR(tables.Add(step.table()));
    const TableDefinition& table = op.tables.back()->definition();
    op.learning_rates.resize(op.tables.size(), step.has_lr() ? step.lr() : table.optimizer.lr);
    ES_RETURN_IF_ERROR(InTable(table.name, CheckLearningRate(op.learning_rates.back())));
    op.gradient_scales.resize(op.tables.size(),
                              step.has_gradient_scale() ? step.gradient_scale() : 1);
    ES_RETURN_IF_ERROR(InTable(table.name, CheckGradientScale(op.gradient_scales.back())));
  }
  ES_ASSIGN_OR_RETURN(const std::vector<int32_t> places, tables.Resolve(request.features()));
  if (request.gradients_size() != request.features_size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("got %d gradients, want one for each of %d features",
                        request.gradients_size(), request.features_size()));
  }

  Validator validator(op, payload, shard, form);
  Redeemed redeemed(tickets, op);
  for (int i = 0; i < request.features_size(); ++i) {
    const v1::Feature& message = request.features(i);
    ES_RETURN_IF_ERROR(InFeature(
        op.tables[places[i]]->name(), i,
        AddUpdateFeature(message, places[i], request.gradients(i), redeemed, validator, op)));
  }
  ES_RETURN_IF_ERROR(validator.Finish(/*name_features=*/true, timing));
  redeemed.ReuseBatch();
  return op;
}

absl::StatusOr<RowsOp> Decode(const v1::ReadRowsRequest& request, const wire::Payload& payload,
                              Shard& shard, Timing& timing) {
  RowsOp op;
  ES_ASSIGN_OR_RETURN(op.tables.emplace_back(), FindPartition(request.table(), shard));
  Validator validator(op, payload, shard);
  ES_RETURN_IF_ERROR(InTable(request.table().name(), ViewRead(request, shard, validator, op)));
  ES_RETURN_IF_ERROR(validator.Finish(/*name_features=*/false, timing));
  return op;
}

absl::StatusOr<RowsOp> Decode(const v1::WriteRowsRequest& request, const wire::Payload& payload,
                              Shard& shard, Timing& timing, IdForm form) {
  RowsOp op;
  ES_ASSIGN_OR_RETURN(op.tables.emplace_back(), FindPartition(request.table(), shard, form));
  ES_ASSIGN_OR_RETURN(const wire::Payload own, Unshared(payload, shard, timing));
  Validator validator(op, own, shard, form);
  ES_RETURN_IF_ERROR(InTable(request.table().name(), ViewWrite(request, validator, op)));
  if (form == IdForm::kIds) {
    ES_RETURN_IF_ERROR(InTable(request.table().name(), CheckWrite(op, own, shard)));
  }
  ES_RETURN_IF_ERROR(validator.Finish(/*name_features=*/false, timing));
  return op;
}

absl::StatusOr<Op> DecodeRows(const v1::TableRef& table, const v1::Tensor& rows,
                              const wire::Payload& payload, Shard& shard) {
  Op op;
  ES_ASSIGN_OR_RETURN(op.tables.emplace_back(), FindPartition(table, shard, IdForm::kRows));
  Validator validator(op, payload, shard, IdForm::kRows);
  ES_RETURN_IF_ERROR(AddIds(rows, validator));
  Timing timing;
  ES_RETURN_IF_ERROR(validator.Finish(/*name_features=*/false, timing));
  return op;
}

absl::StatusOr<std::pair<const uint32_t*, const uint32_t*>> DecodeUsage(
    const Op& op, const v1::Tensor& stamps, const v1::Tensor& uses, const wire::Payload& payload) {
  wire::PayloadReader reader(payload);
  ES_ASSIGN_OR_RETURN(const IndexView first, reader.Indices(stamps, "stamps"));
  ES_ASSIGN_OR_RETURN(const IndexView second, reader.Indices(uses, "uses"));
  if (!op.tables[0]->keyed() || first.size() != op.id_count() || second.size() != op.id_count()) {
    return absl::InvalidArgumentError("want a keyed table, and a stamp and a count for each id");
  }
  return std::pair(static_cast<const uint32_t*>(first.data()),
                   static_cast<const uint32_t*>(second.data()));
}

absl::Status CheckMembership(const v1::Membership& membership) {
  const int32_t count = membership.shard_count();
  const int64_t version = membership.version();
  if (count >= 1 && count <= kMostPartitions && version >= 1 && version <= INT32_MAX &&
      membership.members_size() == (version == 1 ? 0 : count)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "got version %d of %d shards, with %d members; want 1 to %d shards, and a member for each",
      version, count, membership.members_size(), kMostPartitions));
}

absl::StatusOr<wire::Payload> Unshared(const wire::Payload& payload, Shard& shard, Timing& timing) {
  if (!payload.foreign()) return payload;
  const Stopwatch copying(timing.copy);
  ES_ASSIGN_OR_RETURN(wire::Payload copy, shard.pools().NewPayload(payload.size));
  ES_RETURN_IF_ERROR(
      shard.Watch(shard.backend().CopyNow(payload.data(), copy.data(), payload.size)));
  return copy;
}

}  // namespace embedshard::server
