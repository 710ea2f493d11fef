#include "server/request/writer_codec.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/request/decode.h"
#include "table/checks.h"
#include "wire/limits.h"

namespace embedshard::server {
namespace {

// Parts and outcomes are converted by casts.
static_assert(static_cast<int>(Part::Kind::kWrite) == v1::PartRequest::Kind_MAX);
static_assert(static_cast<int>(Part::Reduction::kSum) == v1::PartRequest::Reduction_MAX);
static_assert(static_cast<int>(Outcome::Kind::kSkipped) == v1::PartResponse::Outcome_MAX);

absl::Status CheckRange(const char* field, int64_t value, int64_t lowest, int64_t highest) {
  if (value >= lowest && value <= highest) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %d, want %d to %d", field, value, lowest, highest));
}

absl::StatusOr<std::vector<Part::Revision>> DecodeRevisions(const v1::UpdateRequest& request) {
  if (!request.features().empty() || !request.gradients().empty() || request.has_packed()) {
    return absl::InvalidArgumentError("got features with COMMIT, want only tables");
  }
  std::vector<Part::Revision> revisions;
  for (const v1::TableStep& step : request.tables()) {
    Part::Revision& revision = revisions.emplace_back(Part::Revision{step.table().name()});
    ES_RETURN_IF_ERROR(CheckName(revision.table));
    if (step.has_lr()) revision.lr = step.lr();
    if (step.has_gradient_scale()) revision.gradient_scale = step.gradient_scale();
    ES_RETURN_IF_ERROR(InTable(revision.table, CheckLearningRate(step.lr())));
    ES_RETURN_IF_ERROR(InTable(revision.table, CheckGradientScale(revision.gradient_scale)));
  }
  std::ranges::sort(revisions, {}, &Part::Revision::table);
  const auto twice = std::ranges::adjacent_find(revisions, {}, &Part::Revision::table);
  if (twice == revisions.end()) return revisions;
  return InTable(twice->table, absl::InvalidArgumentError("it is in `tables` twice"));
}

}  // namespace

absl::StatusOr<WriterDefinition> Decode(const v1::OpenWriterRequest& request, const Shard& shard) {
  if (request.writer() == 0 || request.nonce() == 0) {
    return absl::InvalidArgumentError("the writer's id or nonce is 0, want a random number");
  }
  ES_RETURN_IF_ERROR(CheckRange("world_size", request.world_size(), 1, wire::kMaxWorldSize));
  ES_RETURN_IF_ERROR(CheckRange("rank", request.rank(), 0, request.world_size() - 1));
  ES_RETURN_IF_ERROR(CheckRange("the timeout in ms", request.timeout_ms(), 1, wire::kMaxWaitMs));
  ES_RETURN_IF_ERROR(CheckRange("the length of job", std::ssize(request.job()), 0, 128));
  ES_RETURN_IF_ERROR(
      CheckRange("the number of tables", request.tables_size(), 1, wire::kMaxFeatures));
  WriterDefinition definition{.id = request.writer(),
                              .world_size = request.world_size(),
                              .job = request.job(),
                              .asynchronous = request.asynchronous(),
                              .timeout = std::chrono::milliseconds(request.timeout_ms()),
                              .accept_half_step = request.accept_half_step(),
                              .space = request.space()};
  if (request.has_max_staleness()) {
    if (!request.asynchronous() || request.max_staleness() < 0) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "max_staleness is %d, want at least 0, and only for a writer that is not synchronous",
          request.max_staleness()));
    }
    definition.max_staleness = request.max_staleness();
  }
  for (const v1::TableRef& ref : request.tables()) {
    ES_ASSIGN_OR_RETURN(std::shared_ptr<TablePartition> table,
                        shard.Find(ref.name(), ref.instance(), request.space()));
    if (!definition.tables.emplace(ref.name(), std::move(table)).second) {
      return InTable(ref.name(), absl::InvalidArgumentError("it is in `tables` twice"));
    }
  }
  return definition;
}

absl::StatusOr<Part> Decode(const v1::PartRequest& request, const wire::Payload& payload,
                            Tickets& tickets, Shard& shard, Timing& timing, IdForm form) {
  ES_RETURN_IF_ERROR(CheckRange("kind", request.kind(), 0, v1::PartRequest::Kind_MAX));
  ES_RETURN_IF_ERROR(
      CheckRange("reduction", request.reduction(), 0, v1::PartRequest::Reduction_MAX));
  if (!request.non_finite_table().empty()) {
    const auto table = shard.Find(request.non_finite_table(), 0, request.space());
    if (table.ok()) ++(*table)->counters().non_finite_updates;
  }
  Part part{.rank = request.rank(),
            .kind = static_cast<Part::Kind>(request.kind()),
            .want_norms = request.want_norms(),
            .may_stage = request.may_stage(),
            .hold = request.hold(),
            .payload_bytes = payload.size};
  if (part.kind == Part::Kind::kApply || part.kind == Part::Kind::kStage) {
    part.reduction = static_cast<Part::Reduction>(request.reduction());
    // A staged update outlasts its call, after which the client may use its buffer again.
    ES_ASSIGN_OR_RETURN(const wire::Payload kept, part.kind == Part::Kind::kStage || part.hold
                                                      ? Unshared(payload, shard, timing)
                                                      : payload);
    ES_ASSIGN_OR_RETURN(part.op, Decode(request.update(), kept, tickets, shard, timing, form));
  } else if (part.kind == Part::Kind::kCommit) {
    ES_ASSIGN_OR_RETURN(part.revisions, DecodeRevisions(request.update()));
  } else if (part.kind == Part::Kind::kWrite) {
    if (!request.alone()) return absl::InvalidArgumentError("WRITE needs a writer that is alone");
    ES_ASSIGN_OR_RETURN(const wire::Payload own, Unshared(payload, shard, timing));
    for (int i = -1; i < request.more_writes_size(); ++i) {
      const v1::WriteRowsRequest& write = i < 0 ? request.write() : request.more_writes(i);
      if (write.has_make_room_after()) {
        return absl::InvalidArgumentError(
            "got make_room_after in a part, want it only in WriteRows");
      }
      ES_ASSIGN_OR_RETURN(RowsOp op, Decode(write, own, shard, timing, form));
      if (i >= 0 && (op.tables[0]->instance() != part.writes[0].tables[0]->instance() ||
                     op.tables[0]->partition() <= part.writes.back().tables[0]->partition())) {
        return absl::InvalidArgumentError(
            "want more_writes to be of the same table, and of later and later partitions");
      }
      part.writes.push_back(std::move(op));
    }
  } else if (part.kind == Part::Kind::kFail) {
    return absl::AbortedError(request.failure());
  }
  return part;
}

absl::StatusOr<std::vector<HeldUpdate>> Decode(
    const google::protobuf::RepeatedPtrField<v1::HeldUpdate>& messages) {
  std::vector<HeldUpdate> updates;
  for (const v1::HeldUpdate& message : messages) {
    updates.push_back({message.writer(), message.first_rank(), message.number()});
    if (!message.has_commit()) continue;
    ES_ASSIGN_OR_RETURN(updates.back().commit, DecodeRevisions(message.commit()));
  }
  return updates;
}

void Encode(const HeldUpdate& update, v1::HeldUpdate& message) {
  message.set_writer(update.writer);
  message.set_first_rank(update.first_rank);
  message.set_number(update.number);
  message.set_ended(update.ended);
  if (update.commit) Encode(*update.commit, *message.mutable_commit());
}

void Encode(std::span<const Part::Revision> revisions, v1::UpdateRequest& commit) {
  for (const Part::Revision& revision : revisions) {
    v1::TableStep& step = *commit.add_tables();
    step.mutable_table()->set_name(revision.table);
    if (revision.lr) step.set_lr(*revision.lr);
    step.set_gradient_scale(revision.gradient_scale);
  }
}

void Encode(const WriterDefinition& definition, v1::OpenWriterRequest& message) {
  message.set_writer(definition.id);
  message.set_nonce(definition.id);
  message.set_world_size(definition.world_size);
  message.set_job(definition.job);
  message.set_space(definition.space);
  message.set_asynchronous(definition.asynchronous);
  if (definition.max_staleness) message.set_max_staleness(*definition.max_staleness);
  message.set_timeout_ms(definition.timeout.count());
  message.set_accept_half_step(definition.accept_half_step);
  for (const auto& [name, table] : definition.tables) message.add_tables()->set_name(name);
}

v1::History Encode(const History& history) {
  v1::History message;
  message.set_updates(history.updates);
  message.set_digest(history.digest);
  return message;
}

void Encode(const Outcome& outcome, v1::PartResponse& reply) {
  reply.set_outcome(static_cast<v1::PartResponse::Outcome>(outcome.kind));
  reply.set_error_code(outcome.error.raw_code());
  reply.set_error_message(std::string(outcome.error.message()));
  reply.set_ended(outcome.ended);
  for (const auto& [table, squared, partition] : outcome.squared_norms) {
    v1::PartResponse::Norm& norm = *reply.add_norms();
    norm.set_table(table);
    norm.set_squared(squared);
    norm.set_partition(partition);
  }
}

Outcome Decode(const v1::PartResponse& reply) {
  Outcome outcome{
      .kind = static_cast<Outcome::Kind>(reply.outcome()),
      .error = {static_cast<absl::StatusCode>(reply.error_code()), reply.error_message()},
      .ended = reply.ended()};
  for (const auto& norm : reply.norms())
    outcome.squared_norms.push_back({norm.table(), norm.squared(), norm.partition()});
  return outcome;
}

}  // namespace embedshard::server
