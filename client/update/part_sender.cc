#include "client/update/part_sender.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/random_name.h"
#include "base/status_macros.h"
#include "client/session/ride.h"
#include "client/update/healing.h"
#include "client/update/reroute.h"
#include "client/update/verdict.h"
#include "table/checks.h"
#include "wire/limits.h"

namespace embedshard::client {
namespace {

absl::Status CheckHistories(const Session& session, const v1::OpenWriterRequest& request,
                            const std::vector<absl::StatusOr<v1::OpenWriterResponse>>& replies) {
  for (int shard = 0; shard < session.shard_count(); ++shard) {
    if (replies[shard]->histories_size() != request.tables_size()) {
      return absl::InternalError(
          absl::StrCat(session.transport().label(shard), " did not send a history for each table"));
    }
    for (int i = 0; i < request.tables_size(); ++i) {
      const v1::History& first = replies[0]->histories(i);
      const v1::History& other = replies[shard]->histories(i);
      if (first.updates() == other.updates() && first.digest() == other.digest()) continue;
      return InTable(request.tables(i).name(),
                     absl::DataLossError(absl::StrFormat(
                         "an earlier launch left half a step: %s has applied %d of its updates, "
                         "and %s a different %d; set accept_half_step to go on from these rows",
                         session.transport().label(0), first.updates(),
                         session.transport().label(shard), other.updates())));
    }
  }
  return absl::OkStatus();
}

// Makes the call one that sends the part's ids.
void DropTickets(const Parts& parts, Parts::ForShard& part, ShardCall& call) {
  if (const absl::Status status = parts.unpack ? parts.unpack(part) : absl::OkStatus();
      !status.ok()) {
    MakeFailure(status, part);  // The number must still take its turn.
  }
  for (auto& feature : *part.message.mutable_update()->mutable_features()) feature.clear_ticket();
  call.payload = {part.payload.block, part.full_size};
  call.shortcut = {};
}

void Alight(std::span<v1::PartResponse> replies, std::span<ShardCall> calls, Ride& ride) {
  for (size_t shard = 0; shard < replies.size(); ++shard) {
    if (ride.shards[shard].held != 0 && !replies[shard].has_lookup()) return;
    ride.shards[shard].reply = std::move(*replies[shard].mutable_lookup());
    ride.shards[shard].payload = std::move(calls[shard].reply_payload);
  }
  ride.stage = Ride::Stage::kArrived;
}

// Adds in the order of the partitions, wherever those are.
std::map<std::string, double> SumNorms(std::span<const v1::PartResponse> replies) {
  std::vector<const v1::PartResponse::Norm*> norms;
  for (const v1::PartResponse& reply : replies) {
    for (const v1::PartResponse::Norm& norm : reply.norms()) norms.push_back(&norm);
  }
  std::ranges::stable_sort(norms, {}, &v1::PartResponse::Norm::partition);
  std::map<std::string, double> sums;
  for (const v1::PartResponse::Norm* norm : norms) sums[norm->table()] += norm->squared();
  return sums;
}

// Returns whether every shard stages an update when only some of the ranks ask.
absl::StatusOr<bool> OpenOnAll(Session& session, v1::OpenWriterRequest request,
                               const TableList& tables) {
  for (const TableState* table : tables.tables()) *request.add_tables() = session.RefOf(*table);
  std::vector<v1::OpenWriterRequest> messages(session.shard_count(), request);
  const std::vector<Expectation> expected = session.transport().expectations();
  Requests requests;
  for (v1::OpenWriterRequest& message : messages) {
    message.set_epoch(expected[requests.size()].epoch);
    requests.push_back(&message);
  }
  auto replies = session.Call<v1::OpenWriterResponse>("Shard/OpenWriter", requests);
  ES_RETURN_IF_ERROR(FirstError(replies));
  ES_RETURN_IF_ERROR(Heal(session));  // The job's earlier writers have now ended on every shard.
  if (!CheckHistories(session, request, replies).ok()) {
    replies = session.Call<v1::OpenWriterResponse>("Shard/OpenWriter", requests);
    ES_RETURN_IF_ERROR(FirstError(replies));
  }
  ES_RETURN_IF_ERROR(CheckHistories(session, request, replies));
  return std::ranges::all_of(replies, [](auto& reply) { return reply->may_stage(); });
}

}  // namespace

absl::StatusOr<PartSender> PartSender::Open(Connection& connection, const WriterOptions& options) {
  ES_RETURN_IF_ERROR(connection.session()->CatchUp());
  const std::chrono::milliseconds wait = options.timeout.value_or(std::min(
      connection.context().options().timeout, std::chrono::milliseconds(wire::kMaxWaitMs)));
  v1::OpenWriterRequest request;
  request.set_writer(options.id);
  request.set_rank(options.rank);
  request.set_world_size(options.world_size);
  request.set_nonce(NewRandomName());
  request.set_job(options.job);
  request.set_asynchronous(!options.synchronous);
  if (options.max_staleness) request.set_max_staleness(*options.max_staleness);
  request.set_timeout_ms(wait.count());
  request.set_accept_half_step(options.accept_half_step);
  TableList tables;
  for (const Table& table : options.tables) {
    ES_RETURN_IF_ERROR(tables.Add(connection.context(), table.state()).status());
  }
  PartSender sender(connection, options.id, options.rank, wait);
  sender.sole_ = options.world_size == 1 || !options.synchronous;
  const auto open = [&](Session& session) { return OpenOnAll(session, request, tables); };
  ES_ASSIGN_OR_RETURN(sender.may_stage_, connection.Following(open));
  return sender;
}

absl::Status PartSender::SendAlone(Connection& connection, Kind kind, Parts parts,
                                   bool may_refuse) {
  Context& context = connection.context();
  if (context.wants_healing()) {
    if (const absl::Status healed =
            connection.Following([](Session& session) { return Heal(session); });
        !healed.ok()) {
      return {healed.code(), absl::StrCat(healed.message(), "; no shard applied the update")};
    }
    context.wants_healing() = false;
  }
  if (kind == v1::PartRequest::APPLY) parts.ride = context.TakeRide();
  ES_RETURN_IF_ERROR(
      context.pipeline().AwaitAll(Pipeline::Kind::kLookup, context.options().interrupted));
  const Context::LoneWriter writer = context.TakeLoneWriter();
  PartSender sender(connection, writer.id, 0, std::chrono::milliseconds(0));
  sender.alone_ = true;
  sender.number_ = writer.number;
  const absl::Status status = kind == v1::PartRequest::APPLY
                                  ? sender.Apply(std::move(parts), may_refuse).status()
                                  : sender.SendAndCommit(kind, std::move(parts), [] {}).status();
  kind == v1::PartRequest::APPLY ? context.NoteStep() : context.NoteChange();
  if (sender.end_.ok()) {
    context.ReturnLoneWriter({writer.id, sender.number_});
  } else {
    context.wants_healing() = true;
  }
  return status;
}

void PartSender::Abandon(const Session& session, std::span<const v1::PartResponse> replies) const {
  v1::CloseWriterRequest request;
  request.set_writer(id_);
  request.set_settled(true);
  Requests requests;
  for (const v1::PartResponse& reply : replies) {
    requests.push_back(reply.outcome() == v1::PartResponse::STAGED ? &request : nullptr);
  }
  CallOptions options = session.OptionsFor("Shard/CloseWriter");
  options.retry_timeout = {};
  session.transport().Ask<v1::CloseWriterResponse>(options, requests);
}

Parts NewParts(Session& session, const std::string& non_finite_table, const std::string& failure) {
  Parts::ForShard part;
  part.message.set_non_finite_table(non_finite_table);
  part.message.set_failure(failure.substr(0, wire::kMaxFailureBytes));
  return {std::vector(session.shard_count(), part), session.shared_from_this()};
}

absl::StatusOr<PartSender::Exchanged> PartSender::Exchange(Kind kind, Parts& parts) const {
  const Session& session = *parts.session;
  Ride* const ride = parts.ride.get();
  Exchanged done{std::vector<v1::PartResponse>(parts.shards.size())};
  done.holds =
      session.holds_updates() && (kind == v1::PartRequest::APPLY ||
                                  kind == v1::PartRequest::STAGE || kind == v1::PartRequest::WRITE);
  done.rides = ride != nullptr && !done.holds && kind != v1::PartRequest::STAGE &&
               ride->stage == Ride::Stage::kHeld && ride->version == session.version() &&
               (parts.workspace == nullptr || parts.workspace == ride->workspace);
  if (done.rides) parts.workspace = ride->workspace;
  if (parts.workspace == nullptr) {
    ES_ASSIGN_OR_RETURN(parts.workspace, session.context().WorkspaceOn(kHost));
  }
  for (Parts::ForShard& part : parts.shards) {
    const size_t shard = done.calls.size();
    part.message.set_writer(id_);
    part.message.set_rank(rank_);
    part.message.set_number(number_);
    part.message.set_alone(alone_);
    part.message.set_kind(kind);
    part.message.set_hold(done.holds);
    if (done.rides) part.message.set_then_look_up(ride->shards[shard].held);
    done.calls.push_back({&part.message,
                          &done.replies[shard],
                          part.payload,
                          done.rides ? ride->shards[shard].reply_bytes : 0,
                          [&](ShardCall& call) { DropTickets(parts, part, call); },
                          {.payload_is_lent = parts.lent, .stream = parts.stream},
                          [&] { part.message.clear_then_look_up(); }});
  }
  // The shards time the wait for other ranks, because only they can say who is missing.
  CallOptions options = session.OptionsFor("Shard/SendPart", parts.workspace);
  options.timeout = std::min(options.timeout, std::chrono::milliseconds::max() - wait_) + wait_;
  options.writer = id_;
  options.interrupted = interrupted_;
  session.transport().Exchange(options, done.calls);
  return done;
}

// A resize is made when all shards have a number or none has, and the new shards know which. So the
// same number goes to them, and is either a repeat or new.
absl::StatusOr<PartSender::Exchanged> PartSender::Deliver(Kind kind, Parts& parts) const {
  for (bool uncertain = false;;) {
    ES_ASSIGN_OR_RETURN(Exchanged done, Exchange(kind, parts));
    for (ShardCall& call : done.calls) call.uncertain |= uncertain;
    if (kind == v1::PartRequest::WRITE || !parts.session->transport().HasOutdated(done.calls))
      return done;
    uncertain = std::ranges::any_of(
        done.calls, [](const ShardCall& call) { return call.uncertain || call.status.ok(); });
    const absl::StatusOr<std::shared_ptr<Session>> next = connection_->Current(interrupted_);
    if (!next.ok()) {
      for (ShardCall& call : done.calls) {
        if (!call.status.ok()) call.status = next.status();
      }
      return done;
    }
    const bool may_lack_room = Reroute(**next, parts);
    kind = parts.shards[0].message.kind();
    if (kind == v1::PartRequest::APPLY && may_lack_room && parts.shards.size() > 1 &&
        (sole_ || may_stage_)) {
      kind = v1::PartRequest::STAGE;
    }
  }
}

absl::StatusOr<PartSender::Reply> PartSender::Send(Kind kind, Parts parts) {
  ES_RETURN_IF_ERROR(end_);
  ES_ASSIGN_OR_RETURN(Exchanged done, Deliver(kind, parts));
  ++number_;
  Session& session = *parts.session;
  const Verdict verdict = Judge(session, done.calls, done.replies, alone_, done.holds && sole_);
  if (verdict.ends) end_ = verdict.error;
  if (verdict.ends && done.holds && alone_) Abandon(session, done.replies);
  // Every rank has had the same replies, and does the same.
  if (verdict.partly_staged) Send(v1::PartRequest::SKIP, NewParts(session)).IgnoreError();
  ES_RETURN_IF_ERROR(verdict.error);

  if (done.rides) Alight(done.replies, done.calls, *parts.ride);
  const v1::PartResponse::Outcome outcome = done.replies[0].outcome();
  return Reply{.staged = outcome == v1::PartResponse::STAGED,
               .result = {.skipped = outcome == v1::PartResponse::SKIPPED,
                          .squared_norms = SumNorms(done.replies)}};
}

absl::StatusOr<PartSender::Reply> PartSender::SendAndCommit(Kind kind, Parts parts,
                                                            absl::FunctionRef<void()> ready) {
  const std::shared_ptr<Ride> ride = parts.ride;
  // Whatever the kind, another rank may have it staged.
  absl::StatusOr<Reply> reply = Send(kind, std::move(parts));
  ready();
  if (!reply.ok() || !reply->staged) return reply;
  Parts commit = NewParts(*connection_->session());
  commit.ride = ride;
  return Send(v1::PartRequest::COMMIT, std::move(commit));
}

absl::StatusOr<PartSender::Reply> PartSender::Apply(Parts parts, bool may_refuse) {
  const bool stage = may_refuse && parts.shards.size() > 1;
  return SendAndCommit(stage ? v1::PartRequest::STAGE : v1::PartRequest::APPLY, std::move(parts),
                       [] {});
}

absl::StatusOr<PartSender::Reply> PartSender::StageAndCommit(Parts parts,
                                                             absl::FunctionRef<void()> ready) {
  return SendAndCommit(v1::PartRequest::STAGE, std::move(parts), ready);
}

absl::Status PartSender::Close(bool leave) {
  if (closed_) return absl::OkStatus();
  // After a failure its last part may be on only some shards, which would then decide differently.
  if (leave) ES_RETURN_IF_ERROR(end_);
  closed_ = true;
  v1::CloseWriterRequest request;
  request.set_settled(end_.ok());
  end_.Update(absl::FailedPreconditionError("the writer has been closed"));
  request.set_writer(id_);
  request.set_rank(rank_);
  request.set_leave(leave);
  return connection_->Following([&](const Session& session) {
    request.set_layout_version(session.version());
    return FirstError(session.Broadcast<v1::CloseWriterResponse>("Shard/CloseWriter", request));
  });
}

}  // namespace embedshard::client
