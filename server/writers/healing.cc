// WriterRegistry's part in deciding the updates that dead clients have left held.

#include <algorithm>

#include "server/writers/writer_registry.h"

namespace embedshard::server {

std::vector<HeldUpdate> WriterRegistry::Holds(const Namespace& scope) const {
  std::vector<HeldUpdate> holds;
  const MutexLock lock(mutex_);
  for (const auto& [id, entry] : writers_) {
    for (const RankGroup& group : entry.writer.groups()) {
      if (group.holds() && Covers(scope, entry.writer.definition().space))
        holds.push_back({id, group.first_rank(), group.number()});
    }
  }
  return holds;
}

HeldUpdate WriterRegistry::Recall(HeldUpdate update) const {
  const MutexLock lock(mutex_);
  const HeldUpdate* const committed = commits_.Find(update);
  update.commit = committed != nullptr ? committed->commit : std::nullopt;
  const auto entry = writers_.find(update.writer);
  if (entry == writers_.end()) {
    update.ended = std::ranges::count(forgotten_, update.writer) > 0;
  } else {
    const RankGroup* const group = entry->second.writer.FindGroup(update.first_rank);
    update.ended = group != nullptr && !entry->second.writer.IsOpen(*group);
  }
  return update;
}

void WriterRegistry::EndHolders(std::span<const HeldUpdate> updates) {
  MutexLock lock(mutex_);
  for (const HeldUpdate& update : updates) {
    const auto entry = writers_.find(update.writer);
    if (entry == writers_.end()) {
      if (std::ranges::count(forgotten_, update.writer) == 0) Forget(update.writer);
    } else if (Writer& writer = entry->second.writer; writer.definition().asynchronous) {
      writer.Close(update.first_rank, /*leave=*/true);
    } else {
      writer.End(absl::FailedPreconditionError("the writer has ended on another shard"));
    }
  }
  const auto running = [&](const HeldUpdate& update) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto entry = writers_.find(update.writer);
    if (entry == writers_.end()) return false;
    const RankGroup* const group = entry->second.writer.FindGroup(update.first_rank);
    return group != nullptr && group->running();
  };
  while (std::ranges::any_of(updates, running)) finished_.wait(lock);
}

std::vector<WriterRegistry::GroupName> WriterRegistry::SettleHolds(
    std::span<const HeldUpdate> updates) {
  std::vector<GroupName> ready;
  const MutexLock lock(mutex_);
  for (const auto& [id, rank, number, ended, commit] : updates) {
    const auto entry = writers_.find(id);
    if (draining_ || entry == writers_.end()) continue;
    Writer& writer = entry->second.writer;
    const RankGroup* const group = writer.FindGroup(rank);
    if (group == nullptr || !group->holds() || group->running() || group->number() != number) {
      continue;
    }
    if (commit && writer.Commit(rank, *commit)) ready.push_back({id, rank});
    if (!commit && !writer.IsOpen(*group)) writer.DropStaged(rank);
  }
  return ready;
}

void WriterRegistry::RecordLate(const Writer& writer, const RankGroup& group,
                                uint64_t fingerprint) {
  for (const std::shared_ptr<TablePartition>& table : group.changed()) {
    const auto found = records_[table].find(writer.definition().job);
    if (found == records_[table].end()) continue;
    JobRecord& record = found->second;
    Entry& latest = writers_.at(record.writer);
    const bool replaced = record.writer != writer.definition().id;
    // Such a writer has emptied the history, on the shards that had this update too.
    if (replaced && latest.writer.definition().accept_half_step) continue;
    for (History* history :
         {&record.history, replaced ? &latest.inherited[table->name()] : nullptr}) {
      if (history != nullptr) *history = {history->updates + 1, history->digest + fingerprint};
    }
  }
}

}  // namespace embedshard::server
