// The primary's half of entry.h.
#include <array>

#include "base/status_macros.h"
#include "server/checkpoint/saved_writers.h"
#include "server/replication/entry.h"
#include "server/request/op_codec.h"
#include "server/request/writer_codec.h"
#include "wire/table_codec.h"

namespace embedshard::server {
namespace {

using Message = v1::LogEntry;

void Name(WriterRegistry::GroupName group, int64_t number, Message::Group& message) {
  message.set_writer(group.writer);
  message.set_rank(group.rank);
  message.set_number(number);
}

IndexView AsIndices(const uint32_t* values, int64_t count) {
  return {reinterpret_cast<const int32_t*>(values), count};
}

// Has an overload for each kind of change that a log carries.
struct Encoder {
  void operator()(const change::CreateTable& change) const {
    Message::CreateTable& own = *message.mutable_create_table();
    *own.mutable_request()->mutable_definition() = wire::Encode(change.definition);
    own.mutable_request()->set_instance(change.instance);
    message.set_space(change.space);
    own.mutable_request()->set_step(change.step);
    if (change.layout) *own.mutable_request()->mutable_layout() = wire::Encode(*change.layout);
    if (!change.restored) return;
    own.set_restored(true);
    own.set_changed(change.restored->changed);
    own.set_keys(change.restored->keys);
  }

  void operator()(const change::DropTable& change) const {
    v1::DropTableRequest& own = *message.mutable_drop_table();
    message.set_space(change.space);
    own.mutable_table()->set_name(change.name);
    own.mutable_table()->set_instance(change.instance);
    own.set_only_if_unchanged(change.only_if_unchanged);
  }

  void operator()(const change::UpdateRows& change) const {
    arrays.Add(change.op, *message.mutable_update_rows());
  }

  void operator()(const change::WriteRows& change) const {
    message.mutable_write_rows()->set_only_existing(change.op.only_existing);
    arrays.Add(change.op, *message.mutable_write_rows()->mutable_request());
  }

  void operator()(const change::PutKeys& change) const {
    Message::PutKeys& own = *message.mutable_put_keys();
    const IndexView ids = change.op.features[0].ids;
    *own.mutable_table() = RefOf(*change.op.tables[0]);
    own.set_candidates(change.candidates);
    arrays.Add(ids, *own.mutable_ids());
    arrays.Add(AsIndices(change.stamps, ids.size()), *own.mutable_stamps());
    arrays.Add(AsIndices(change.uses, ids.size()), *own.mutable_uses());
  }

  void operator()(const change::DropKeys& change) const {
    Message::DropKeys& own = *message.mutable_drop_keys();
    *own.mutable_table() = RefOf(*change.op.tables[0]);
    own.set_candidates(change.candidates);
    arrays.Add(change.op.features[0].ids, *own.mutable_ids());
  }

  void operator()(const change::OpenRank& change) const {
    v1::OpenWriterRequest& own = *message.mutable_open_rank();
    Encode(change.definition, own);
    own.set_rank(change.rank);
    own.set_nonce(change.nonce);
    own.set_epoch(change.epoch);
  }

  void operator()(const change::AddPart& change) const {
    const auto& [address, part] = change;
    Message::AddPart& own = *message.mutable_add_part();
    own.set_payload_bytes(part.payload_bytes);
    own.set_failure_code(part.failure.raw_code());
    v1::PartRequest& request = *own.mutable_request();
    request.set_writer(address.writer);
    request.set_rank(address.rank);
    request.set_number(address.number);
    request.set_alone(address.alone);
    request.set_epoch(address.epoch);
    request.set_space(address.space);
    request.set_kind(static_cast<v1::PartRequest::Kind>(part.kind));
    request.set_reduction(static_cast<v1::PartRequest::Reduction>(part.reduction));
    request.set_want_norms(part.want_norms);
    request.set_may_stage(part.may_stage);
    request.set_hold(part.hold);
    request.set_failure(std::string(part.failure.message()));
    arrays.Add(part.op, *request.mutable_update());
    Encode(part.revisions, *request.mutable_update());
    for (const RowsOp& write : part.writes) {
      arrays.Add(write,
                 request.has_write() ? *request.add_more_writes() : *request.mutable_write());
    }
  }

  void operator()(const change::DecideUpdate& change) const {
    Name(change.group, 0, *message.mutable_decide_update());
  }

  void operator()(const change::CloseRank& change) const {
    v1::CloseWriterRequest& own = *message.mutable_close_rank();
    own.set_writer(change.writer);
    own.set_rank(change.rank);
    own.set_leave(change.leave);
    own.set_settled(change.settled);
  }

  void Heal(v1::HealRequest::Action action, std::span<const HeldUpdate> updates) const {
    message.mutable_heal()->set_action(action);
    for (const HeldUpdate& update : updates) Encode(update, *message.mutable_heal()->add_updates());
  }
  void operator()(const change::EndHolders& change) const {
    Heal(v1::HealRequest::END, change.updates);
  }
  void operator()(const change::SettleHolds& change) const {
    Heal(v1::HealRequest::SETTLE, change.updates);
  }

  void operator()(const change::ExpireWriter& change) const {
    Message::ExpireWriter& own = *message.mutable_expire_writer();
    Name(change.lapse.group, change.lapse.number, *own.mutable_group());
    own.set_error_code(change.lapse.error.raw_code());
    own.set_error_message(std::string(change.lapse.error.message()));
  }

  void operator()(const change::SetPause& change) const {
    Message::SetPause& own = *message.mutable_set_pause();
    message.set_space(change.scope);
    if (!change.pause) return;
    own.set_paused(true);
    for (const auto& [group, number] : change.pause->catch_up) {
      Name({group.first, group.second}, number, *own.add_catch_up());
    }
  }

  void operator()(const change::TurnAwayParts& /*change*/) const {
    message.mutable_turn_away_parts();
  }
  void operator()(const change::JoinFleet& change) const { message.set_join_fleet(change.fleet); }
  void operator()(const change::MarkLost& change) const {
    message.set_space(change.space);
    message.set_mark_lost(change.message);
  }
  void operator()(const change::BeginRestore& change) const {
    message.set_space(change.space);
    message.set_begin_restore(change.message);
  }
  void operator()(const change::EndRestore& change) const {
    message.set_space(change.space);
    message.set_end_restore(change.epoch.value_or(0));
  }

  void operator()(const change::BeginCopy& change) const {
    Message::BeginCopy& own = *message.mutable_begin_copy();
    own.set_fleet(change.fleet);
    own.mutable_runs()->Add(change.runs.begin(), change.runs.end());
    *own.mutable_namespaces() = Encode(change.standings);
    *own.mutable_membership() = change.membership;
  }

  void operator()(const change::SetMembership& change) const {
    *message.mutable_set_membership() = change.membership;
  }
  void operator()(const change::BeginResize& change) const {
    *message.mutable_begin_resize() = change.plan;
  }
  void operator()(const change::PrepareResize& change) const {
    *message.mutable_prepare_resize() = change.inheritance;
  }
  void operator()(const change::EndResize& change) const { message.set_end_resize(change.commit); }

  void operator()(const change::LoadWriters& /*change*/) const { message.mutable_load_writers(); }

  // These begin and end a process's run, when it has no backups.
  void operator()(const change::StartRun& /*change*/) const {}
  void operator()(const change::ResumeRun& /*change*/) const {}
  void operator()(const change::DrainWriters& /*change*/) const {}

  Message& message;
  OpEncoder& arrays;
};

absl::StatusOr<wire::Payload> PayloadOf(const WriterRegistry::Saved& writers, Shard& shard) {
  ES_ASSIGN_OR_RETURN(const v1::Ledger ledger, Encode(writers, shard));
  if (ledger.ByteSizeLong() > INT32_MAX) {
    return absl::ResourceExhaustedError("the updates that are staged come to over 2 GiB");
  }
  const std::string bytes = ledger.SerializeAsString();
  ES_ASSIGN_OR_RETURN(wire::Payload payload, shard.pools().NewPayload(std::ssize(bytes)));
  ES_RETURN_IF_ERROR(shard.pools().Write(payload, 0, std::array{std::string_view(bytes)}));
  return payload;
}

}  // namespace

absl::StatusOr<Entry> Encode(const Change& change, Shard& shard) {
  Entry entry;
  OpEncoder arrays;
  std::visit(Encoder{entry.message, arrays}, change);
  if (entry.message.change_case() == Message::CHANGE_NOT_SET) {
    return absl::FailedPreconditionError("no backup can follow the start or the end of a run");
  }
  const auto* const load = std::get_if<change::LoadWriters>(&change);
  ES_ASSIGN_OR_RETURN(entry.payload,
                      load != nullptr ? PayloadOf(load->writers, shard) : arrays.Gather(shard));
  return entry;
}

void NoteResult(const absl::StatusOr<Applied>& applied, v1::LogEntry& message) {
  if (applied.ok()) {
    message.set_result(applied->decision.changed | applied->decision.staged << 32);
    message.set_eviction_put_off(applied->eviction_put_off);
  } else if (message.has_open_rank()) {  // It may have ended earlier writers all the same.
    message.set_result(-1);
  } else {
    message.mutable_nothing();
  }
}

}  // namespace embedshard::server
