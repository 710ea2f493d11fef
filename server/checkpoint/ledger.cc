#include "server/checkpoint/ledger.h"

#include <algorithm>
#include <cstring>

#include "kernels/status_macros.h"
#include "proto/tensor_codec.h"
#include "server/decode.h"
#include "server/writer_codec.h"

namespace embedshard::server {
namespace {

absl::Status Damaged() { return absl::DataLossError("the record of applied updates is damaged"); }

int64_t MillisecondsOf(Clock::duration time) {
  return std::max<int64_t>(std::chrono::duration_cast<std::chrono::milliseconds>(time).count(), 0);
}

absl::Status CopyOut(const void* from, size_t bytes, v1::DataType dtype, Shard& shard,
                     v1::Tensor& tensor) {
  tensor.set_dtype(dtype);
  tensor.mutable_data()->resize(bytes);
  return shard.backend().CopyNow(from, tensor.mutable_data()->data(), bytes);
}

absl::Status CopyOut(IndexView view, Shard& shard, v1::Tensor& tensor) {
  return CopyOut(view.data(), view.bytes(), view.wide() ? v1::INT64 : v1::INT32, shard, tensor);
}

absl::Status EncodeFeature(const kernels::Feature& feature, const Table& table, Shard& shard,
                           v1::Feature& message) {
  message.set_table(feature.table);
  ES_RETURN_IF_ERROR(CopyOut(feature.ids, shard, *message.mutable_ids()));
  const IndexOutput ids(message.mutable_ids()->mutable_data()->data(), feature.ids.wide());
  const IndexView rows = ids.View(0, feature.ids.size());
  for (int64_t i = 0; i < rows.size(); ++i) {
    ids.Set(i, table.layout().placement.IdOf(table.part(), rows[i]));
  }
  if (feature.pooling == Pooling::kNone) return absl::OkStatus();

  message.set_pooling(feature.pooling == Pooling::kSum ? v1::Feature::SUM : v1::Feature::MEAN);
  ES_RETURN_IF_ERROR(CopyOut(feature.offsets, shard, *message.mutable_offsets()));
  if (feature.id_weights != nullptr) {
    return CopyOut(feature.id_weights, rows.size() * sizeof(float), v1::FLOAT32, shard,
                   *message.mutable_id_weights());
  }
  if (feature.mean_counts == nullptr) return absl::OkStatus();
  return CopyOut({feature.mean_counts, feature.outputs()}, shard, *message.mutable_mean_counts());
}

// The request that would make this job.
absl::Status EncodeUpdate(const UpdateJob& job, Shard& shard, v1::UpdateRequest& request) {
  for (size_t i = 0; i < job.tables.size(); ++i) {
    v1::TableStep& step = *request.add_tables();
    step.mutable_table()->set_name(job.tables[i]->name());
    step.mutable_table()->set_instance(job.tables[i]->instance());
    step.set_lr(job.learning_rates[i]);
    step.set_gradient_scale(job.gradient_scales[i]);
  }
  for (size_t i = 0; i < job.features.size(); ++i) {
    const kernels::Feature& feature = job.features[i];
    const ConstMatrixView& gradient = job.gradients[i];
    ES_RETURN_IF_ERROR(
        EncodeFeature(feature, *job.tables[feature.table], shard, *request.add_features()));
    ES_RETURN_IF_ERROR(CopyOut(gradient.data, gradient.bytes(), wire::Encode(gradient.dtype), shard,
                               *request.add_gradients()));
  }
  return absl::OkStatus();
}

// A table that has been dropped is left out, and its writer's parts then fail as they would have.
void EncodeDefinition(const WriterDefinition& definition, const Shard& shard,
                      v1::OpenWriterRequest& message) {
  message.set_writer(definition.id);
  message.set_nonce(definition.id);
  message.set_world_size(definition.world_size);
  message.set_job(definition.job);
  message.set_asynchronous(definition.asynchronous);
  if (definition.max_staleness) message.set_max_staleness(*definition.max_staleness);
  message.set_timeout_ms(definition.timeout.count());
  message.set_accept_half_step(definition.accept_half_step);
  for (const auto& [name, table] : definition.tables) {
    if (shard.Find(name, table->instance()).ok()) message.add_tables()->set_name(name);
  }
}

}  // namespace

absl::Status Ledger::SaveGroup(const Group& group, Clock::time_point stopped, Shard& shard,
                               v1::Ledger::Group& message) {
  message.set_number(group.number_);
  message.set_steps(group.steps_);
  message.set_idle_ms(MillisecondsOf(stopped - group.finished_));
  message.set_waited_ms(MillisecondsOf(group.waited_));
  for (const std::shared_ptr<Table>& table : group.changed_) {
    if (shard.Find(table->name(), table->instance()).ok()) message.add_changed(table->name());
  }
  if (group.refusal_) Encode(*group.refusal_, *message.mutable_refusal());
  for (const Group::Member& member : group.members_) {
    v1::Ledger::Member& saved = *message.add_members();
    saved.set_sent(member.sent);
    saved.set_left(member.left);
    if (member.outcome) Encode(*member.outcome, *saved.mutable_outcome());
  }
  if (!group.staged_) return absl::OkStatus();
  return EncodeUpdate(*group.staged_, shard, *message.mutable_staged());
}

absl::Status Ledger::LoadGroup(const v1::Ledger::Group& message, Shard& shard, Group& group) {
  if (message.members_size() != group.size()) return Damaged();
  group.number_ = message.number();
  group.steps_ = message.steps();
  group.finished_ = Clock::now() - std::chrono::milliseconds(message.idle_ms());
  group.waited_ = std::chrono::milliseconds(message.waited_ms());
  for (const std::string& name : message.changed()) {
    ES_ASSIGN_OR_RETURN(group.changed_.emplace_back(), shard.Find(name, 0));
  }
  if (message.has_refusal()) group.refusal_ = Decode(message.refusal());
  for (int i = 0; i < group.size(); ++i) {
    const v1::Ledger::Member& saved = message.members(i);
    group.members_[i].sent = saved.sent();
    group.members_[i].left = saved.left();
    if (saved.has_outcome()) group.members_[i].outcome = Decode(saved.outcome());
  }
  if (!message.has_staged()) return absl::OkStatus();

  v1::UpdateRequest request = message.staged();
  ES_ASSIGN_OR_RETURN(const wire::Payload payload, wire::Pack(request, shard.pools()));
  Tickets none(0);
  Timing timing;
  absl::StatusOr<UpdateJob> job = Decode(request, payload, none, shard, timing);
  if (absl::IsNotFound(job.status()))
    return absl::OkStatus();  // Its commit fails, as it would have.
  ES_RETURN_IF_ERROR(job.status());
  ES_RETURN_IF_ERROR(shard.Stage(*job, nullptr, timing));
  group.staged_ = *std::move(job);
  return absl::OkStatus();
}

absl::StatusOr<v1::Ledger> Ledger::Save(const Writers& writers) {
  const std::lock_guard lock(writers.mutex_);
  Shard& shard = writers.shard_;
  const Clock::time_point stopped = writers.stopped_.value_or(Clock::now());
  v1::Ledger ledger;
  ledger.mutable_forgotten()->Add(writers.forgotten_.begin(), writers.forgotten_.end());
  for (const auto& [id, entry] : writers.writers_) {
    const Writer& writer = entry.writer;
    v1::Ledger::Writer message;
    EncodeDefinition(writer.definition(), shard, *message.mutable_definition());
    if (message.definition().tables().empty() && !writer.definition().alone()) {
      ledger.add_forgotten(id);
      continue;
    }
    Encode({.error = writer.end()}, *message.mutable_end());
    for (const auto& [name, history] : entry.inherited) {
      (*message.mutable_inherited())[name] = Encode(history);
    }
    for (const Writer::Rank& rank : writer.ranks_) {
      v1::Ledger::Rank& saved = *message.add_ranks();
      saved.set_nonce(rank.nonce);
      saved.set_closed(rank.closed);
    }
    for (const Group& group : writer.groups()) {
      ES_RETURN_IF_ERROR(SaveGroup(group, stopped, shard, *message.add_groups()));
    }
    *ledger.add_writers() = std::move(message);
  }
  for (const auto& [table, seats] : writers.seats_) {
    if (!writers.Holds(*table)) continue;
    for (const auto& [job, seat] : seats) {
      v1::Ledger::Seat& saved = *ledger.add_seats();
      saved.set_table(table->name());
      saved.set_job(job);
      saved.set_writer(seat.writer);
      *saved.mutable_history() = Encode(seat.history);
    }
  }
  for (const auto& [table, step] : writers.accepted_steps_) {
    if (writers.Holds(*table)) (*ledger.mutable_accepted_steps())[table->name()] = step;
  }
  return ledger;
}

absl::Status Ledger::Load(const v1::Ledger& ledger, Writers& writers) {
  const std::lock_guard lock(writers.mutex_);
  Shard& shard = writers.shard_;
  for (const uint64_t id : ledger.forgotten()) writers.Forget(id);
  for (const v1::Ledger::Writer& message : ledger.writers()) {
    WriterDefinition definition{
        .id = message.definition().writer(),
        .timeout = std::chrono::milliseconds(message.definition().timeout_ms())};
    if (!message.definition().tables().empty()) {
      ES_ASSIGN_OR_RETURN(definition, Decode(message.definition(), shard));
    }
    Writers::Entry entry{Writer(definition, writers.pause_)};
    Writer& writer = entry.writer;
    if (std::ssize(writer.ranks_) != message.ranks_size() ||
        std::ssize(writer.groups_) != message.groups_size()) {
      return Damaged();
    }
    writer.end_ = Decode(message.end()).error;
    for (const auto& [name, history] : message.inherited()) {
      entry.inherited[name] = {history.updates(), history.digest()};
    }
    for (int rank = 0; rank < message.ranks_size(); ++rank) {
      writer.ranks_[rank] = {message.ranks(rank).nonce(), message.ranks(rank).closed()};
      writer.closed_ranks_ += message.ranks(rank).closed() ? 1 : 0;
    }
    for (int i = 0; i < message.groups_size(); ++i) {
      ES_RETURN_IF_ERROR(LoadGroup(message.groups(i), shard, writer.groups_[i]));
    }
    writers.writers_.emplace(definition.id, std::move(entry));
  }
  for (const auto& [name, step] : ledger.accepted_steps()) {
    ES_ASSIGN_OR_RETURN(const std::shared_ptr<Table> table, shard.Find(name, 0));
    writers.accepted_steps_[table] = step;
  }
  for (const v1::Ledger::Seat& seat : ledger.seats()) {
    ES_ASSIGN_OR_RETURN(const std::shared_ptr<Table> table, shard.Find(seat.table(), 0));
    if (!writers.writers_.contains(seat.writer())) return Damaged();
    writers.seats_[table][seat.job()] = {seat.writer(),
                                         {seat.history().updates(), seat.history().digest()}};
  }
  return absl::OkStatus();
}

}  // namespace embedshard::server
