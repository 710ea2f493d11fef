// The backup's half of entry.h.
#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/checkpoint/saved_writers.h"
#include "server/replication/entry.h"
#include "server/request/decode.h"
#include "server/request/writer_codec.h"
#include "server/store/file_system.h"
#include "table/checks.h"
#include "wire/table_codec.h"

namespace embedshard::server {
namespace {

using Message = v1::LogEntry;

absl::Status StatusOf(int32_t code, const std::string& text) {
  return {static_cast<absl::StatusCode>(code), text};
}

class Decoder {
 public:
  Decoder(const wire::Payload& payload, Shard& shard) : payload_(payload), shard_(shard) {}

  absl::StatusOr<Change> Read(const Message& entry) {
    const Namespace& space = entry.space();
    switch (entry.change_case()) {
      case Message::kCreateTable:
        return Read(entry.create_table(), space);
      case Message::kDropTable: {
        const v1::DropTableRequest& own = entry.drop_table();
        return change::DropTable{space, own.table().name(), own.table().instance(),
                                 own.only_if_unchanged()};
      }
      case Message::kUpdateRows: {
        ES_ASSIGN_OR_RETURN(UpdateOp op, Decode(entry.update_rows(), payload_, none_, shard_,
                                                timing_, IdForm::kRows));
        return change::UpdateRows{std::move(op)};
      }
      case Message::kWriteRows: {
        ES_ASSIGN_OR_RETURN(RowsOp op, Decode(entry.write_rows().request(), payload_, shard_,
                                              timing_, IdForm::kRows));
        op.only_existing = entry.write_rows().only_existing();
        return change::WriteRows{std::move(op)};
      }
      case Message::kPutKeys:
        return Read(entry.put_keys());
      case Message::kDropKeys: {
        const Message::DropKeys& own = entry.drop_keys();
        ES_ASSIGN_OR_RETURN(Op op, DecodeRows(own.table(), own.ids(), payload_, shard_));
        if (!op.tables[0]->keyed()) return absl::InvalidArgumentError("want a keyed table");
        return change::DropKeys{std::move(op), own.candidates()};
      }
      case Message::kOpenRank: {
        const v1::OpenWriterRequest& own = entry.open_rank();
        ES_ASSIGN_OR_RETURN(WriterDefinition definition, Decode(own, shard_));
        return change::OpenRank{std::move(definition), own.rank(), own.nonce(), own.epoch()};
      }
      case Message::kAddPart:
        return Read(entry.add_part());
      case Message::kDecideUpdate:
        return change::DecideUpdate{{entry.decide_update().writer(), entry.decide_update().rank()}};
      case Message::kCloseRank: {
        const v1::CloseWriterRequest& own = entry.close_rank();
        return change::CloseRank{own.writer(), own.rank(), own.leave(), own.settled()};
      }
      case Message::kHeal: {
        ES_ASSIGN_OR_RETURN(std::vector<HeldUpdate> updates, Decode(entry.heal().updates()));
        if (entry.heal().action() == v1::HealRequest::END)
          return change::EndHolders{std::move(updates)};
        return change::SettleHolds{std::move(updates)};
      }
      case Message::kExpireWriter: {
        const Message::ExpireWriter& own = entry.expire_writer();
        return change::ExpireWriter{{{own.group().writer(), own.group().rank()},
                                     own.group().number(),
                                     StatusOf(own.error_code(), own.error_message())}};
      }
      case Message::kSetPause:
        return Read(entry.set_pause(), space);
      case Message::kTurnAwayParts:
        return change::TurnAwayParts{};
      case Message::kJoinFleet:
        return change::JoinFleet{entry.join_fleet()};
      case Message::kMarkLost:
        return change::MarkLost{space, entry.mark_lost()};
      case Message::kBeginRestore:
        return change::BeginRestore{space, entry.begin_restore()};
      case Message::kEndRestore:
        if (entry.end_restore() == 0) return change::EndRestore{space};
        return change::EndRestore{space, entry.end_restore()};
      case Message::kBeginCopy:
        return Read(entry.begin_copy());
      case Message::kLoadWriters:
        return ReadWriters();
      case Message::kSetMembership:
        ES_RETURN_IF_ERROR(CheckMembership(entry.set_membership()));
        return change::SetMembership{entry.set_membership()};
      case Message::kBeginResize:
        ES_RETURN_IF_ERROR(CheckMembership(entry.begin_resize().next()));
        return change::BeginResize{entry.begin_resize()};
      case Message::kPrepareResize:
        return change::PrepareResize{entry.prepare_resize()};
      case Message::kEndResize:
        return change::EndResize{entry.end_resize()};
      default:
        return absl::UnimplementedError("its kind is unknown; is the primary of a later release?");
    }
  }

 private:
  absl::StatusOr<Change> Read(const Message::CreateTable& own, const Namespace& space) const {
    change::CreateTable change{
        .space = space, .instance = own.request().instance(), .step = own.request().step()};
    ES_ASSIGN_OR_RETURN(change.definition, wire::Decode(own.request().definition()));
    ES_ASSIGN_OR_RETURN(change.layout,
                        wire::Decode(own.request().layout(), change.definition, shard_.id().count));
    if (own.restored())
      change.restored = {own.changed(), std::clamp<int64_t>(own.keys(), 0, Directory::kMaxSlots)};
    return change;
  }

  absl::StatusOr<Change> Read(const Message::PutKeys& own) {
    ES_ASSIGN_OR_RETURN(Op op, DecodeRows(own.table(), own.ids(), payload_, shard_));
    ES_ASSIGN_OR_RETURN(const auto usage, DecodeUsage(op, own.stamps(), own.uses(), payload_));
    return change::PutKeys{std::move(op), own.candidates(), usage.first, usage.second};
  }

  absl::StatusOr<Change> Read(const Message::AddPart& own) {
    const v1::PartRequest& request = own.request();
    change::AddPart change{{request.writer(), request.rank(), request.number(), request.alone(),
                            request.epoch(), request.space()}};
    if (request.kind() == v1::PartRequest::FAIL) {
      change.part = {.rank = request.rank(),
                     .kind = Part::Kind::kFail,
                     .failure = StatusOf(own.failure_code(), request.failure())};
    } else {
      ES_ASSIGN_OR_RETURN(change.part,
                          Decode(request, payload_, none_, shard_, timing_, IdForm::kRows));
    }
    change.part.payload_bytes = own.payload_bytes();
    return change;
  }

  static Change Read(const Message::SetPause& own, const Namespace& scope) {
    if (!own.paused()) return change::SetPause{std::nullopt, scope};
    Pause pause;
    for (const Message::Group& group : own.catch_up()) {
      pause.catch_up[{group.writer(), group.rank()}] = group.number();
    }
    return change::SetPause{std::move(pause), scope};
  }

  static absl::StatusOr<Change> Read(const Message::BeginCopy& own) {
    if (own.runs().empty()) return absl::InvalidArgumentError("it names no run");
    ES_RETURN_IF_ERROR(CheckMembership(own.membership()));
    return change::BeginCopy{own.fleet(),
                             {own.runs().begin(), own.runs().end()},
                             Decode(own.namespaces()),
                             own.membership()};
  }

  absl::StatusOr<Change> ReadWriters() {
    ES_ASSIGN_OR_RETURN(const wire::HostBytes bytes,
                        shard_.pools().Read(payload_, 0, payload_.size));
    v1::Ledger ledger;
    if (!ledger.ParseFromArray(bytes.bytes.data(), static_cast<int>(bytes.bytes.size()))) {
      return DamagedRecord();
    }
    ES_ASSIGN_OR_RETURN(WriterRegistry::Saved writers, Decode(ledger, shard_));
    return change::LoadWriters{std::move(writers)};
  }

  const wire::Payload& payload_;
  Shard& shard_;
  Tickets none_{0};
  Timing timing_;
};

absl::Status Compare(const Message::Compare& message, const wire::Payload& payload, Shard& shard) {
  ES_ASSIGN_OR_RETURN(const Op op, DecodeRows(message.table(), message.ids(), payload, shard));
  ES_ASSIGN_OR_RETURN(const uint64_t digest, DigestOf(op.tables[0], op.features[0].ids, shard));
  if (digest == message.digest()) return absl::OkStatus();
  return InTable(message.table().name(), absl::DataLossError("its rows are not the primary's"));
}

}  // namespace

absl::Status Follow(const Entry& entry, ShardState& state) {
  const Message& message = entry.message;
  if (message.has_nothing()) return absl::OkStatus();
  if (message.has_compare()) return Compare(message.compare(), entry.payload, state.shard());
  ES_ASSIGN_OR_RETURN(Change change, Decoder(entry.payload, state.shard()).Read(message));
  const absl::StatusOr<Applied> applied = state.Replay(std::move(change));
  if (message.result() < 0 && !applied.ok()) return absl::OkStatus();
  ES_RETURN_IF_ERROR(applied.status());
  if (message.eviction_put_off() || applied->eviction_put_off) {
    return absl::ResourceExhaustedError(absl::StrCat(
        message.eviction_put_off() ? "the primary" : "it", " had no memory to evict rows with"));
  }
  Message own;
  NoteResult(applied, own);
  if (own.result() == message.result()) return absl::OkStatus();
  return absl::DataLossError(absl::StrFormat(
      "entry %d has not had the outcome that it had on the primary; do the copies have the same "
      "limits, and as much memory?",
      message.number()));
}

absl::StatusOr<uint64_t> DigestOf(const std::shared_ptr<TablePartition>& table, IndexView rows,
                                  Shard& shard) {
  RowsOp op{{.tables = {table}, .features = {{.ids = rows}}}};
  for (const RowField field : FieldsOf(table->definition())) {
    const FieldShape shape = *ShapeOf(field, table->definition());
    op.fields.push_back({field, {nullptr, shape.dtype, rows.size(), shape.width}});
  }
  kernels::Carving carving;
  for (RowsOp::Field& field : op.fields) carving.Add(field.values);
  ES_ASSIGN_OR_RETURN(const kernels::Loan memory, carving.Borrow(shard.pools().pinned()));
  Timing timing;
  ES_RETURN_IF_ERROR(shard.Read(op, timing));
  std::string sums =
      absl::StrCat(table->counters().step.load(), " ", table->counters().rows.load());
  for (const auto& [field, values] : op.fields) {
    absl::StrAppend(
        &sums, " ",
        Checksum({static_cast<const char*>(values.data), static_cast<size_t>(values.bytes())}));
  }
  return Checksum(sums);
}

}  // namespace embedshard::server
