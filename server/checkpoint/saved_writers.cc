#include "server/checkpoint/saved_writers.h"

#include <algorithm>
#include <tuple>
#include <type_traits>

#include "base/status_macros.h"
#include "server/request/decode.h"
#include "server/request/op_codec.h"
#include "server/request/writer_codec.h"
#include "wire/tensor_codec.h"

namespace embedshard::server {
namespace {

int64_t MillisecondsOf(Clock::duration time) {
  return std::max<int64_t>(std::chrono::duration_cast<std::chrono::milliseconds>(time).count(), 0);
}

// Turns the rows in a tensor's data into the whole table's ids.
void NameIds(const TablePartition& table, v1::Tensor& tensor) {
  const bool wide = tensor.dtype() == v1::INT64;
  const IndexOutput ids(tensor.mutable_data()->data(), wide);
  const IndexView rows = ids.View(0, std::ssize(tensor.data()) / (wide ? 8 : 4));
  for (int64_t i = 0; i < rows.size(); ++i) {
    ids.Set(i, table.placement().IdOf(table.partition(), rows[i]));
  }
}

// The request that would make this op, with its tensors in their `data`.
template <typename SomeOp, typename Request>
absl::Status EncodeOp(const SomeOp& op, Shard& shard, Request& request) {
  OpEncoder encoder;
  encoder.Add(op, request);
  ES_ASSIGN_OR_RETURN(const wire::Payload payload, encoder.Gather(shard));
  ES_RETURN_IF_ERROR(wire::Unpack(payload, shard.pools(), request));
  if constexpr (std::is_same_v<SomeOp, RowsOp>) {
    NameIds(*op.tables[0], *request.mutable_ids());
  } else {
    for (int i = 0; i < request.features_size(); ++i) {
      NameIds(*op.tables[op.features[i].table], *request.mutable_features(i)->mutable_ids());
    }
  }
  return absl::OkStatus();
}

absl::Status DecodeWrite(v1::WriteRowsRequest request, Shard& shard, RankGroup::Saved& group) {
  ES_ASSIGN_OR_RETURN(const wire::Payload payload, wire::Pack(request, shard.pools()));
  Timing timing;
  absl::StatusOr<RowsOp> op = Decode(request, payload, shard, timing);
  if (absl::IsNotFound(op.status())) return absl::OkStatus();
  ES_ASSIGN_OR_RETURN(group.writes.emplace_back(), std::move(op));
  group.staged.emplace();
  group.holding = Holding::kAfterApply;
  return absl::OkStatus();
}

absl::Status EncodeGroup(const RankGroup::Saved& group, Shard& shard, v1::Ledger::Group& message) {
  message.set_number(group.number);
  message.set_steps(group.steps);
  message.set_idle_ms(MillisecondsOf(group.idle));
  message.set_waited_ms(MillisecondsOf(group.waited));
  for (const std::shared_ptr<TablePartition>& table : group.changed)
    message.add_changed(table->name());
  if (group.refusal) Encode(*group.refusal, *message.mutable_refusal());
  for (const RankGroup::Saved::Member& member : group.members) {
    v1::Ledger::Member& encoded = *message.add_members();
    encoded.set_sent(member.sent);
    encoded.set_left(member.left);
    if (member.outcome) Encode(*member.outcome, *encoded.mutable_outcome());
  }
  for (const RowsOp& write : group.writes)
    ES_RETURN_IF_ERROR(EncodeOp(write, shard, *message.add_writes()));
  if (!group.staged || !group.writes.empty()) return absl::OkStatus();
  if (group.holding == Holding::kAfterStage) message.set_held(v1::PartRequest::STAGE);
  if (group.holding == Holding::kAfterApply) message.set_held(v1::PartRequest::APPLY);
  return EncodeOp(*group.staged, shard, *message.mutable_staged());
}

absl::StatusOr<RankGroup::Saved> DecodeGroup(const v1::Ledger::Group& message,
                                             const Namespace& space, Shard& shard) {
  RankGroup::Saved group{.number = message.number(),
                         .steps = message.steps(),
                         .idle = std::chrono::milliseconds(message.idle_ms()),
                         .waited = std::chrono::milliseconds(message.waited_ms())};
  for (const std::string& name : message.changed()) {
    ES_ASSIGN_OR_RETURN(group.changed.emplace_back(), shard.Find(name, 0, space));
  }
  if (message.has_refusal()) group.refusal = Decode(message.refusal());
  for (const v1::Ledger::Member& member : message.members()) {
    group.members.push_back({member.sent(), member.left()});
    if (member.has_outcome()) group.members.back().outcome = Decode(member.outcome());
  }
  for (const v1::WriteRowsRequest& write : message.writes())
    ES_RETURN_IF_ERROR(DecodeWrite(write, shard, group));
  if (!message.has_staged()) return group;
  if (message.has_held()) {
    group.holding =
        message.held() == v1::PartRequest::APPLY ? Holding::kAfterApply : Holding::kAfterStage;
  }

  v1::UpdateRequest request = message.staged();
  ES_ASSIGN_OR_RETURN(const wire::Payload payload, wire::Pack(request, shard.pools()));
  Tickets none(0);
  Timing timing;
  absl::StatusOr<UpdateOp> op = Decode(request, payload, none, shard, timing);
  if (absl::IsNotFound(op.status())) return group;  // Its commit fails, as it would have.
  ES_ASSIGN_OR_RETURN(group.staged, std::move(op));
  return group;
}

absl::Status EncodeWriter(const WriterRegistry::Saved::Entry& entry, Shard& shard,
                          v1::Ledger::Writer& message) {
  Encode(entry.writer.definition, *message.mutable_definition());
  Encode({.error = entry.writer.end}, *message.mutable_end());
  for (const auto& [name, history] : entry.inherited) {
    (*message.mutable_inherited())[name] = Encode(history);
  }
  for (const Writer::Rank& rank : entry.writer.ranks) {
    v1::Ledger::Rank& encoded = *message.add_ranks();
    encoded.set_nonce(rank.nonce);
    encoded.set_closed(rank.closed);
  }
  for (const RankGroup::Saved& group : entry.writer.groups) {
    ES_RETURN_IF_ERROR(EncodeGroup(group, shard, *message.add_groups()));
  }
  return absl::OkStatus();
}

absl::StatusOr<WriterRegistry::Saved::Entry> DecodeWriter(const v1::Ledger::Writer& message,
                                                          Shard& shard) {
  WriterRegistry::Saved::Entry entry;
  Writer::Saved& writer = entry.writer;
  writer.definition = {.id = message.definition().writer(),
                       .timeout = std::chrono::milliseconds(message.definition().timeout_ms()),
                       .space = message.definition().space()};
  if (!message.definition().tables().empty()) {
    ES_ASSIGN_OR_RETURN(writer.definition, Decode(message.definition(), shard));
  }
  writer.end = Decode(message.end()).error;
  for (const auto& [name, history] : message.inherited()) {
    entry.inherited[name] = {history.updates(), history.digest()};
  }
  for (const v1::Ledger::Rank& rank : message.ranks()) {
    writer.ranks.push_back({rank.nonce(), rank.closed()});
  }
  for (const v1::Ledger::Group& group : message.groups()) {
    ES_ASSIGN_OR_RETURN(writer.groups.emplace_back(),
                        DecodeGroup(group, writer.definition.space, shard));
  }
  return entry;
}

}  // namespace

absl::StatusOr<v1::Ledger> Encode(const WriterRegistry::Saved& saved, Shard& shard) {
  v1::Ledger ledger;
  ledger.mutable_forgotten()->Add(saved.forgotten.begin(), saved.forgotten.end());
  for (const HeldUpdate& update : saved.commits) Encode(update, *ledger.add_commits());
  for (const WriterRegistry::Saved::Entry& entry : saved.writers) {
    ES_RETURN_IF_ERROR(EncodeWriter(entry, shard, *ledger.add_writers()));
  }
  for (const auto& [table, records] : saved.records) {
    for (const auto& [job, record] : records) {
      v1::Ledger::Seat& encoded = *ledger.add_seats();
      encoded.set_table(table->name());
      encoded.set_space(table->space());
      encoded.set_job(job);
      encoded.set_writer(record.writer);
      *encoded.mutable_history() = Encode(record.history);
    }
  }
  // The records are in the order of their addresses, which differs from process to process.
  std::ranges::stable_sort(*ledger.mutable_seats(), {}, [](const v1::Ledger::Seat& seat) {
    return std::tie(seat.space(), seat.table());
  });
  for (const auto& [table, step] : saved.accepted_steps) {
    const std::string prefix = table->space().empty() ? "" : table->space() + '\t';
    (*ledger.mutable_accepted_steps())[prefix + table->name()] = step;
  }
  return ledger;
}

absl::StatusOr<WriterRegistry::Saved> Decode(const v1::Ledger& ledger, Shard& shard) {
  WriterRegistry::Saved saved{.forgotten = {ledger.forgotten().begin(), ledger.forgotten().end()}};
  ES_ASSIGN_OR_RETURN(saved.commits, Decode(ledger.commits()));
  for (const v1::Ledger::Writer& message : ledger.writers()) {
    ES_ASSIGN_OR_RETURN(saved.writers.emplace_back(), DecodeWriter(message, shard));
  }
  for (const auto& [name, step] : ledger.accepted_steps()) {
    const size_t start = name.find('\t') + 1;
    ES_ASSIGN_OR_RETURN(
        const std::shared_ptr<TablePartition> table,
        shard.Find(name.substr(start), 0, name.substr(0, start > 0 ? start - 1 : 0)));
    saved.accepted_steps[table] = step;
  }
  for (const v1::Ledger::Seat& record : ledger.seats()) {
    ES_ASSIGN_OR_RETURN(const std::shared_ptr<TablePartition> table,
                        shard.Find(record.table(), 0, record.space()));
    saved.records[table][record.job()] = {record.writer(),
                                          {record.history().updates(), record.history().digest()}};
  }
  return saved;
}

}  // namespace embedshard::server
