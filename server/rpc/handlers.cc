#include "server/rpc/handlers.h"

#include <utility>
#include <vector>

#include "base/log/log.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "server/request/decode.h"
#include "server/request/packed.h"
#include "server/request/writer_codec.h"
#include "server/storage/growth.h"
#include "server/storage/listing.h"
#include "table/checks.h"
#include "wire/limits.h"
#include "wire/shortage.h"
#include "wire/table_codec.h"

namespace embedshard::server {
namespace {

constexpr int64_t kIdsInAListing = 1 << 16;

void Describe(const HeldTable& table, v1::TableInfo& info) {
  TablePartition& first = *table.first();
  *info.mutable_definition() = wire::Encode(first.definition());
  info.set_instance(first.instance());
  info.set_space(first.space());
  info.set_step(first.counters().step);
  info.set_changed(table.changed());
  info.set_always_decays(true);
  if (!table.layout.reason.empty()) *info.mutable_layout() = wire::Encode(table.layout);
  for (const std::shared_ptr<TablePartition>& partition : table.partitions) {
    if (!partition->has_rows()) continue;
    v1::PartitionInfo& own = *info.add_partitions();
    own.set_partition(partition->partition());
    own.set_rows(partition->counters().rows);
    own.set_memory_bytes(partition->memory_bytes());
    own.set_host_memory_bytes(partition->counters().host_bytes);
    const Traffic traffic = partition->traffic();
    own.set_ids_per_second(traffic.ids);
    own.set_rows_per_second(traffic.rows);
    info.set_rows(info.rows() + own.rows());
    info.set_memory_bytes(info.memory_bytes() + own.memory_bytes());
    info.set_host_memory_bytes(info.host_memory_bytes() + own.host_memory_bytes());
  }
}

void CountTables(const Shard& shard, v1::ShardInfo& reply) {
  Standings listed;
  for (const auto& [space, standing] : shard.standings()) {
    if (!standing.needs_restore.empty()) listed[space] = standing;
  }
  const std::vector<SharedTable> tables = shard.HeldTables();
  for (const SharedTable& table : tables) {
    const Namespace& space = table->first()->space();
    if (!listed.contains(space)) listed[space] = shard.standing(space);
  }
  for (v1::NamespaceInfo& info : Encode(listed)) {
    for (const SharedTable& table : tables) {
      if (table->first()->space() != info.space()) continue;
      info.set_tables(info.tables() + 1);
      for (const std::shared_ptr<TablePartition>& own : table->partitions) {
        info.set_table_bytes(info.table_bytes() + own->memory_bytes());
        info.set_host_table_bytes(info.host_table_bytes() + own->counters().host_bytes);
      }
    }
    if (Covers(reply.space(), info.space())) {
      reply.set_tables(reply.tables() + info.tables());
      reply.set_table_bytes(reply.table_bytes() + info.table_bytes());
    }
    *reply.add_namespaces() = std::move(info);
  }
}

}  // namespace

absl::Status Handlers::Handle(v1::GetShardInfoRequest& request, v1::ShardInfo& reply, Call& call) {
  ES_RETURN_IF_ERROR(shard_.health());
  reply.set_frozen(
      state_.transition().frozen());  // First: it is cleared after the rest has changed.
  reply.set_resizing(resizer_.busy());
  *reply.mutable_membership() = shard_.membership();
  if (!request.want_all()) reply.mutable_membership()->clear_members();
  reply.set_shard_index(shard_.id().index);
  reply.set_shard_count(reply.membership().shard_count());
  reply.set_started_count(shard_.started_count());
  reply.set_version(EMBEDSHARD_VERSION);
  reply.set_device(shard_.backend().device());
  reply.set_device_description(shard_.backend().description());
  reply.set_total_bytes(shard_.usage().total_bytes);
  reply.set_free_bytes(shard_.usage().free_bytes);
  reply.set_max_message_bytes(shard_.limits().message_bytes);
  reply.set_max_update_bytes(shard_.limits().update_bytes);
  reply.set_max_update_ids(shard_.limits().update_ids);
  if (request.want_all() && !shard_.backend().is_host()) {
    reply.set_total_host_bytes(kernels::TotalHostBytes());
    reply.set_free_host_bytes(kernels::FreeHostBytes());
  }
  reply.set_space(call.space());
  reply.set_caller_only_reads(call.access() == Access::kLookup);
  CountTables(shard_, reply);
  const Standing standing = shard_.standing(call.space());
  reply.set_epoch(standing.epoch);
  reply.set_restored(standing.restored);
  reply.set_needs_restore(standing.needs_restore);
  const Checkpointers::Activity activity = checkpointers_.ActivityOf(call.space());
  reply.set_last_checkpoint_time(activity.last_checkpoint_time);
  reply.set_fleet(shard_.fleet());
  for (const uint64_t run : shard_.runs()) reply.add_runs(run);
  reply.set_paused(activity.paused);
  reply.set_saving(activity.saving);
  reply.set_paused_ms(activity.paused_for.count());
  if (resources_.shared_buffers != nullptr) {
    reply.set_sharing_socket(resources_.shared_buffers->socket_name());
  }
  reply.set_takes_packed(true);
  reply.set_takes_lanes(true);
  reply.set_holds_updates(true);
  reply.set_mailbox_socket(local_.mailbox_socket);
  reply.set_local_key(local_.key);
  if (const kernels::Sharing* gpu = shard_.backend().sharing()) reply.set_gpu_uuid(gpu->uuid());
  return absl::OkStatus();
}

absl::Status Handlers::Handle(v1::JoinFleetRequest& request, v1::JoinFleetResponse& reply,
                              Call& /*call*/) {
  if (request.fleet() == 0) return absl::InvalidArgumentError("fleet is 0, want a random number");
  reply.set_fleet(checkpointers_.JoinFleet(request.fleet()));
  return absl::OkStatus();
}

absl::Status Handlers::Handle(v1::CreateTableRequest& request, v1::TableInfo& reply, Call& call) {
  ES_ASSIGN_OR_RETURN(const TableDefinition definition, wire::Decode(request.definition()));
  ES_RETURN_IF_ERROR(InTable(definition.name, CheckFirstStep(request.step())));
  ES_ASSIGN_OR_RETURN(TableLayout layout,
                      wire::Decode(request.layout(), definition, shard_.id().count));
  // Such a client would go on to make the fixed layout on other shards.
  if (const auto held = shard_.FindHeld(definition.name, 0, call.space());
      held.ok() && !(*held)->fixed && request.layout_version() == 0 && !request.has_layout()) {
    return NeedsUpgrade(definition.name);
  }
  ES_RETURN_IF_ERROR(checkpointers_.NoteServing(call.space()));
  const uint64_t instance = request.instance() != 0 ? request.instance() : NewRandomName();
  ES_ASSIGN_OR_RETURN(
      const Applied created,
      state_.Apply(change::CreateTable{call.space(), definition, instance, request.step(),
                                       std::nullopt, std::move(layout)},
                   {&call.timing()}));
  Describe(*created.table, reply);
  reply.set_warning(
      WarnOfOutgrowing(*created.table->first(), shard_.Tables(), shard_.backend(), shard_.usage()));
  if (!reply.warning().empty()) Log(Level::kWarning, reply.warning());
  return absl::OkStatus();
}

absl::Status Handlers::Handle(v1::DescribeTableRequest& request, v1::TableInfo& reply,
                              Call& /*call*/) {
  ES_ASSIGN_OR_RETURN(
      const SharedTable table,
      shard_.FindHeld(request.table().name(), request.table().instance(), request.space()));
  Describe(*table, reply);
  return absl::OkStatus();
}

absl::Status Handlers::Handle(v1::ListTablesRequest& request, v1::ListTablesResponse& reply,
                              Call& /*call*/) {
  for (const SharedTable& table : shard_.TablesIn(request.space()))
    Describe(*table, *reply.add_tables());
  return absl::OkStatus();
}

absl::Status Handlers::Handle(v1::DropTableRequest& request, v1::DropTableResponse& /*reply*/,
                              Call& call) {
  const change::DropTable drop{call.space(), request.table().name(), request.table().instance(),
                               request.only_if_unchanged()};
  return state_.Apply(drop, {&call.timing()}).status();
}

absl::Status Handlers::Handle(v1::LookupRequest& request, v1::LookupResponse& reply, Call& call) {
  if (request.replaces() != 0) tickets_.TakeHeld(request.replaces());
  ES_RETURN_IF_ERROR(call.Receive(request));
  const wire::Payload& payload = call.payload().payload;
  const wire::Handover* const handover = call.handover() ? &*call.handover() : nullptr;
  ES_ASSIGN_OR_RETURN(
      LookupOp op, request.has_packed()
                       ? DecodePacked(request, payload, handover, packings_, shard_, call.timing())
                       : Decode(request, payload, shard_, call.timing()));
  op.name = {request.source(), request.sequence()};
  op.will_update = request.want_ticket() && call.access() == Access::kAll;
  if (handover != nullptr && !request.hold()) op.stream = handover->stream;
  if (!request.hold()) return LookUp(std::move(op), reply, call);
  // Only a token that may send the part can take up room for it.
  if (call.access() == Access::kAll) reply.set_ticket(tickets_.Hold(std::move(op)));
  return absl::OkStatus();
}

absl::Status Handlers::LookUp(LookupOp op, v1::LookupResponse& reply, Call& call) {
  std::vector<MatrixView*> outputs;
  std::vector<v1::Tensor*> tensors;
  for (MatrixView& output : op.outputs) {
    outputs.push_back(&output);
    tensors.push_back(reply.add_outputs());
  }
  ES_RETURN_IF_ERROR(call.PlaceReply(outputs, tensors));
  if (op.packed) UnpackOutput(op);
  op.sort_at_once = call.shares_gpu();
  ES_RETURN_IF_ERROR(shard_.Lookup(op, call.timing()));
  if (op.will_update) reply.set_ticket(tickets_.Add(std::move(op)));
  return absl::OkStatus();
}

absl::Status Handlers::Handle(v1::UpdateRequest& request, v1::UpdateResponse& reply, Call& call) {
  ES_RETURN_IF_ERROR(call.Receive(request));
  ES_ASSIGN_OR_RETURN(UpdateOp op,
                      Decode(request, call.payload().payload, tickets_, shard_, call.timing()));
  ES_RETURN_IF_ERROR(CheckShare(shard_.limits(), 1, call.payload().payload.size, op.id_count()));
  ES_ASSIGN_OR_RETURN(const Applied applied,
                      state_.Apply(change::UpdateRows{std::move(op)}, {&call.timing()}));
  reply.mutable_steps()->Add(applied.steps.begin(), applied.steps.end());
  return absl::OkStatus();
}

absl::Status Handlers::Handle(v1::OpenWriterRequest& request, v1::OpenWriterResponse& reply,
                              Call& call) {
  ES_ASSIGN_OR_RETURN(const WriterDefinition definition, Decode(request, shard_));
  ES_ASSIGN_OR_RETURN(
      const Applied opened,
      state_.Apply(change::OpenRank{definition, request.rank(), request.nonce(), call.epoch()}));
  reply.set_may_stage(true);
  for (const v1::TableRef& table : request.tables()) {
    *reply.add_histories() = Encode(opened.histories.at(table.name()));
  }
  return absl::OkStatus();
}

absl::Status Handlers::Handle(v1::CloseWriterRequest& request, v1::CloseWriterResponse& /*reply*/,
                              Call& /*call*/) {
  return state_
      .Submit(
          change::CloseRank{request.writer(), request.rank(), request.leave(), request.settled()})
      .status();
}

absl::Status Handlers::Handle(v1::HealRequest& request, v1::HealResponse& reply, Call& /*call*/) {
  ES_ASSIGN_OR_RETURN(const std::vector<HeldUpdate> updates, Decode(request.updates()));
  if (request.action() == v1::HealRequest::END) {
    ES_RETURN_IF_ERROR(state_.Apply(change::EndHolders{updates}).status());
  } else if (request.action() == v1::HealRequest::SETTLE) {
    ES_RETURN_IF_ERROR(state_.Submit(change::SettleHolds{updates}).status());
  }
  for (const HeldUpdate& update : updates)
    Encode(state_.writers().Recall(update), *reply.add_known());
  for (const HeldUpdate& update : state_.writers().Holds(request.space()))
    Encode(update, *reply.add_held());
  return absl::OkStatus();
}

absl::Status Handlers::Park(v1::PartRequest& request, const std::shared_ptr<Call>& call) {
  const WriterRegistry::Address address{request.writer(), request.rank(), request.number(),
                                        request.alone(),  call->epoch(),  call->space()};
  // A repeat is known before its payload and its tickets are looked at.
  absl::StatusOr<Part> part = absl::UnavailableError("the part came before its turn");
  if (state_.writers().Wants(address)) {
    ES_RETURN_IF_ERROR(call->Receive(request, request.writer()));
    auto [payload, charge] = std::move(call->payload());
    // Its client cannot give up while the shard has its memory, and a pause may be long.
    if (payload.handed_over && checkpointers_.paused()) {
      ES_ASSIGN_OR_RETURN(payload, Unshared(payload, shard_, call->timing()));
    }
    part = Decode(request, payload, tickets_, shard_, call->timing());
    if (absl::IsOutOfRange(part.status()) || absl::IsInternal(part.status())) return part.status();
    if (absl::IsResourceExhausted(part.status())) return RetryIfShort(part.status());
    if (part.ok()) part->op.claims.push_back(std::move(charge));
    if (part.ok() && part->kind == Part::Kind::kApply && !part->hold && payload.handed_over) {
      part->op.stream = call->handover()->stream;
    }
  }
  call->Discard();
  // A bad part still takes its turn, so that the other ranks hear of it.
  if (!part.ok()) {
    part = Part{.rank = request.rank(),
                .kind = Part::Kind::kFail,
                .failure = {part.status().code(),
                            part.status().message().substr(0, wire::kMaxFailureBytes)}};
  }

  ++waiting_parts_;
  const auto answer = [this, call,
                       held = request.then_look_up()](const absl::StatusOr<Outcome>& outcome) {
    --waiting_parts_;
    // Rows may have changed before the device failed, so that is no refusal.
    if (!outcome.ok() || absl::IsInternal(outcome->error)) {
      call->Fail(outcome.ok() ? outcome->error : outcome.status());
      return;
    }
    call->timing().queue += outcome->timing.queue;
    call->timing().kernel += outcome->timing.kernel;
    call->NoteRefusal(outcome->error);
    v1::PartResponse reply;
    Encode(*outcome, reply);
    const bool decided = reply.outcome() == v1::PartResponse::APPLIED ||
                         reply.outcome() == v1::PartResponse::SKIPPED;
    // This thread may have other ranks to answer.
    if (held == 0 || !decided || !later_([=, this] { FinishWithRows(held, reply, *call); })) {
      call->Finish(reply);
    }
  };
  const absl::Status added =
      state_.Submit(change::AddPart{address, *std::move(part)}, {.answer = answer}).status();
  if (!added.ok()) --waiting_parts_;
  return added;
}

void Handlers::FinishWithRows(uint64_t held, v1::PartResponse reply, Call& call) {
  std::optional<LookupOp> op = tickets_.TakeHeld(held);
  // The part has its outcome, so no failure here may be the call's. A Lookup will meet it again.
  if (op && LookUp(*std::move(op), *reply.mutable_lookup(), call).ok() &&
      call.CheckCurrent().ok() && call.TryToFinish(reply).ok()) {
    return;
  }
  reply.clear_lookup();
  call.DropReply();
  call.Finish(reply);
}

absl::Status Handlers::Handle(v1::ReadRowsRequest& request, v1::ReadRowsResponse& reply,
                              Call& call) {
  ES_RETURN_IF_ERROR(call.Receive(request));
  ES_ASSIGN_OR_RETURN(RowsOp op, Decode(request, call.payload().payload, shard_, call.timing()));
  std::vector<MatrixView*> outputs;
  std::vector<v1::Tensor*> tensors;
  for (auto& [field, values] : op.fields) {
    v1::RowValues& message = *reply.add_fields();
    message.set_field(wire::Encode(field));
    outputs.push_back(&values);
    tensors.push_back(message.mutable_values());
  }
  ES_RETURN_IF_ERROR(call.PlaceReply(outputs, tensors));
  return shard_.Read(op, call.timing());
}

absl::Status Handlers::Handle(v1::WriteRowsRequest& request, v1::WriteRowsResponse& reply,
                              Call& call) {
  ES_RETURN_IF_ERROR(call.Receive(request));
  ES_ASSIGN_OR_RETURN(RowsOp op, Decode(request, call.payload().payload, shard_, call.timing()));
  ES_ASSIGN_OR_RETURN(const Applied applied,
                      state_.Apply(change::WriteRows{std::move(op)}, {&call.timing()}));
  reply.set_new_ids(applied.new_ids);
  return absl::OkStatus();
}

absl::Status Handlers::Handle(v1::ListIdsRequest& request, v1::ListIdsResponse& reply, Call& call) {
  ES_ASSIGN_OR_RETURN(const std::shared_ptr<TablePartition> table,
                      FindPartition(request.table(), shard_));
  if (!table->definition().keys || request.cursor() < 0) {
    return InTable(table->name(),
                   absl::InvalidArgumentError("want a keyed table, and a cursor of at least 0"));
  }
  return shard_.Hold({&table, 1}, call.timing(), [&](wire::Work& work) -> absl::Status {
    ES_ASSIGN_OR_RETURN(
        const Listing listing,
        ListIds(*table, RosterOf(*table, Listed::kRows), request.cursor(),
                request.limit() > 0 ? std::min<int64_t>(request.limit(), kIdsInAListing)
                                    : kIdsInAListing,
                work.backend()));
    reply.mutable_ids()->Add(listing.ids.begin(), listing.ids.end());
    reply.set_next(listing.next);
    return absl::OkStatus();
  });
}

absl::Status Handlers::Handle(v1::UploadRequest& request, v1::UploadResponse& /*reply*/,
                              Call& call) {
  const Stopwatch copying(call.timing().copy);
  const uint64_t writer = call.access() == Access::kAll ? request.writer() : 0;
  return shard_.Watch(resources_.transfers.Upload(
      {request.transfer(), request.offset(), request.size(), writer}, call.pieces()));
}

absl::Status Handlers::Handle(v1::DownloadRequest& request, v1::DownloadResponse& /*reply*/,
                              Call& call) {
  const Stopwatch copying(call.timing().copy);
  absl::StatusOr<wire::HostBytes> bytes =
      resources_.transfers.Download(request.transfer(), request.offset(), request.size());
  ES_RETURN_IF_ERROR(shard_.Watch(bytes.status()));
  call.SetReplyBytes(*std::move(bytes));
  return absl::OkStatus();
}

}  // namespace embedshard::server
