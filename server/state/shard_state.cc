#include "server/state/shard_state.h"

#include "base/status_macros.h"
#include "server/engine/slots.h"

namespace embedshard::server {
namespace {

// Has an overload for each kind of change.
struct Applier {
  absl::Status operator()(const change::CreateTable& change) const {
    ES_ASSIGN_OR_RETURN(applied.table, shard.Create(change.definition, change.instance, timing,
                                                    /*initialize=*/!change.restored, change.space,
                                                    change.step, change.layout));
    if (!change.restored) return absl::OkStatus();
    const auto& partitions = applied.table->partitions;
    return shard.Hold(partitions, timing, [&](wire::Work& work) {
      for (const std::shared_ptr<TablePartition>& own : partitions) {
        own->counters().changed = change.restored->changed;
        if (!own->keyed()) continue;
        ES_RETURN_IF_ERROR(
            own->GrowKeys(change.restored->keys / std::ssize(partitions), work.backend()));
      }
      return absl::OkStatus();
    });
  }

  absl::Status operator()(const change::DropTable& change) const {
    return shard.Drop(change.name, change.instance, change.only_if_unchanged, timing, change.space);
  }

  absl::Status operator()(change::UpdateRows& change) const {
    ES_RETURN_IF_ERROR(shard.Update(change.op, timing));
    const auto& tables = change.op.tables;
    for (size_t i = 0; i < tables.size(); ++i) {
      if (i > 0 && tables[i]->name() == tables[i - 1]->name()) continue;
      applied.steps.push_back(change.op.steps[i]);
    }
    return absl::OkStatus();
  }

  absl::Status operator()(change::WriteRows& change) const {
    ES_RETURN_IF_ERROR(shard.Write(change.op, timing));
    applied.new_ids = change.op.new_ids;
    return absl::OkStatus();
  }

  absl::Status operator()(const change::PutKeys& change) const {
    return shard.Hold(change.op.tables, timing, [&](wire::Work& work) {
      TablePartition& table = *change.op.tables[0];
      if (change.candidates && !table.storage().candidates) return absl::OkStatus();
      return Slots::Restore(table, change.candidates, change.op.features[0].ids, change.stamps,
                            change.uses, work);
    });
  }

  absl::Status operator()(const change::DropKeys& change) const {
    return shard.Hold(change.op.tables, timing, [&](wire::Work& work) {
      TablePartition& table = *change.op.tables[0];
      if (change.candidates && !table.storage().candidates) return absl::OkStatus();
      return Slots::Forget(table, change.candidates, change.op.features[0].ids, work);
    });
  }

  absl::Status operator()(const change::OpenRank& change) const {
    ES_ASSIGN_OR_RETURN(applied.histories,
                        writers.Open(change.definition, change.rank, change.nonce, change.epoch));
    return absl::OkStatus();
  }

  absl::Status operator()(change::AddPart& change) const {
    applied.ready = writers.Receive(change.address, std::move(change.part), answer);
    return absl::OkStatus();
  }

  absl::Status operator()(const change::DecideUpdate& change) const {
    applied.decision = writers.Decide(change.group);
    return absl::OkStatus();
  }

  absl::Status operator()(const change::CloseRank& change) const {
    applied.ready = writers.Close(change.writer, change.rank, change.leave, change.settled);
    return absl::OkStatus();
  }

  absl::Status operator()(const change::EndHolders& change) const {
    writers.EndHolders(change.updates);
    return absl::OkStatus();
  }

  absl::Status operator()(const change::SettleHolds& change) const {
    applied.ready = writers.SettleHolds(change.updates);
    return absl::OkStatus();
  }

  absl::Status operator()(const change::ExpireWriter& change) const {
    writers.Expire(change.lapse);
    return absl::OkStatus();
  }

  absl::Status operator()(const change::SetPause& change) const {
    applied.ready = writers.SetPause(change.pause, change.scope);
    return absl::OkStatus();
  }

  absl::Status operator()(const change::DrainWriters& /*change*/) const {
    writers.Drain();
    return absl::OkStatus();
  }

  absl::Status operator()(const change::TurnAwayParts& /*change*/) const {
    writers.TurnAway();
    return absl::OkStatus();
  }

  absl::Status operator()(const change::BeginCopy& change) const {
    ES_RETURN_IF_ERROR(transition.End(/*commit=*/false, timing));
    writers.Clear();
    for (const SharedTable& table : shard.HeldTables()) {
      const TablePartition& first = *table->first();
      ES_RETURN_IF_ERROR(shard.Drop(first.name(), 0, false, timing, first.space()));
    }
    if (change.membership.version() != 0) shard.SetMembership(change.membership);
    shard.SetFleet(change.fleet);
    shard.SetRuns(change.runs);
    shard.SetStandings(change.standings);
    return absl::OkStatus();
  }

  absl::Status operator()(change::LoadWriters& change) const {
    return writers.Load(std::move(change.writers));
  }

  absl::Status operator()(const change::StartRun& change) const {
    shard.ChangeStanding([&](Standing& standing) { standing.epoch = change.epoch; }, change.space);
    return absl::OkStatus();
  }

  absl::Status operator()(const change::JoinFleet& change) const {
    shard.SetFleet(change.fleet);
    return absl::OkStatus();
  }

  absl::Status operator()(const change::MarkLost& change) const {
    shard.ChangeStanding([&](Standing& standing) { standing.needs_restore = change.message; },
                         change.space);
    return absl::OkStatus();
  }

  absl::Status operator()(const change::BeginRestore& change) const {
    const auto begin = [&](Standing& standing) {
      standing.loading = true;
      standing.needs_restore = change.message;
    };
    shard.ChangeStanding(begin, change.space);
    writers.Reset(change.space);
    return absl::OkStatus();
  }

  absl::Status operator()(const change::EndRestore& change) const {
    const auto end = [&](Standing& standing) {
      standing.loading = false;
      if (change.epoch) standing = {.epoch = *change.epoch, .restored = true};
    };
    shard.ChangeStanding(end, change.space);
    return absl::OkStatus();
  }

  absl::Status operator()(change::ResumeRun& change) const {
    ES_RETURN_IF_ERROR(writers.Load(std::move(change.writers)));
    shard.SetStandings(change.standings);
    change.runs.push_back(shard.lineage().last);
    shard.SetRuns(change.runs);
    return absl::OkStatus();
  }

  absl::Status operator()(const change::SetMembership& change) const {
    shard.SetMembership(change.membership);
    return absl::OkStatus();
  }

  absl::Status operator()(const change::BeginResize& change) const {
    return transition.Begin(change.plan, timing);
  }

  absl::Status operator()(const change::PrepareResize& change) const {
    return transition.Prepare(change.inheritance, timing);
  }

  absl::Status operator()(const change::EndResize& change) const {
    return transition.End(change.commit, timing);
  }

  Shard& shard;
  WriterRegistry& writers;
  Transition& transition;
  Timing& timing;
  const Answer& answer;
  Applied& applied;
};

}  // namespace

absl::StatusOr<Applied> ShardState::Apply(Change change, const Caller& caller) {
  if (journal_ == nullptr) return Replay(std::move(change), caller);
  return journal_->Record(std::move(change),
                          [&](Change recorded) { return Replay(std::move(recorded), caller); });
}

absl::StatusOr<Applied> ShardState::Replay(Change change, const Caller& caller) {
  if (observer_) observer_(change);
  Timing unwanted;
  Timing& timing = caller.timing != nullptr ? *caller.timing : unwanted;
  Applied applied;
  const int64_t put_off = shard_.evictions_put_off();
  ES_RETURN_IF_ERROR(
      std::visit(Applier{shard_, writers_, transition_, timing, caller.answer, applied}, change));
  applied.eviction_put_off = shard_.evictions_put_off() != put_off;
  return applied;
}

absl::StatusOr<Applied> ShardState::Submit(Change change, const Caller& caller) {
  ES_ASSIGN_OR_RETURN(Applied applied, Apply(std::move(change), caller));
  for (const WriterRegistry::GroupName& group : std::exchange(applied.ready, {})) {
    // Only a journal that has closed can refuse it, and the parts are then turned away.
    Apply(change::DecideUpdate{group}).IgnoreError();
  }
  return applied;
}

void ShardState::Expire(Clock::time_point now) {
  for (const WriterRegistry::Lapse& lapse : writers_.FindLapses(now)) {
    Apply(change::ExpireWriter{lapse}).IgnoreError();
  }
}

}  // namespace embedshard::server
