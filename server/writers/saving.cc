// WriterRegistry's state as a value, which outlasts a restart and fills a backup.

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "server/writers/writer_registry.h"

namespace embedshard::server {

WriterRegistry::Saved WriterRegistry::Save(const Namespace& scope) const {
  const MutexLock lock(mutex_);
  Saved saved{.records = records_,
              .accepted_steps = accepted_steps_,
              .forgotten = {forgotten_.begin(), forgotten_.end()},
              .commits = commits_.All()};
  const auto dropped = [&](const auto& entry) {
    return !Covers(scope, entry.first->space()) || !shard_.Has(*entry.first);
  };
  std::erase_if(saved.records, dropped);
  std::erase_if(saved.accepted_steps, dropped);
  for (const auto& [id, entry] : writers_) {
    if (!Covers(scope, entry.writer.definition().space)) continue;
    Writer::Saved writer =
        entry.writer.Save(HaltOf(entry.writer).since.value_or(Clock::now()), shard_);
    if (writer.definition.tables.empty() && !entry.writer.definition().alone()) {
      saved.forgotten.push_back(id);
    } else {
      saved.writers.push_back({std::move(writer), entry.inherited});
    }
  }
  return saved;
}

absl::Status WriterRegistry::Rebind(const Namespace& scope) {
  Saved saved = Save(scope);
  const auto now = [&](const std::shared_ptr<TablePartition>& table) {
    return shard_.Find(table->name(), table->instance(), table->space()).value_or(table);
  };
  for (Saved::Entry& entry : saved.writers) {
    for (auto& [name, table] : entry.writer.definition.tables) table = now(table);
    for (RankGroup::Saved& group : entry.writer.groups) {
      std::ranges::transform(group.changed, group.changed.begin(), now);
    }
  }
  for (auto& [table, records] : std::exchange(saved.records, {})) {
    saved.records[now(table)].merge(records);
  }
  for (const auto& [table, step] : std::exchange(saved.accepted_steps, {})) {
    saved.accepted_steps[now(table)] = step;
  }
  MutexLock lock(mutex_);
  std::erase_if(writers_, [&](const auto& entry) {
    return Covers(scope, entry.second.writer.definition().space);
  });
  EraseRecords([&](const TablePartition& table) { return Covers(scope, table.space()); });
  // The registry keeps these two, so only what Save has added to them is loaded.
  saved.commits.clear();
  std::erase_if(saved.forgotten, [&](uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::ranges::count(forgotten_, id) > 0;
  });
  lock.unlock();
  return Load(std::move(saved));
}

absl::Status WriterRegistry::Load(Saved saved) {
  const MutexLock lock(mutex_);
  for (const uint64_t id : saved.forgotten) Forget(id);
  for (HeldUpdate& update : saved.commits) commits_.Add(std::move(update));
  for (auto& [state, inherited] : saved.writers) {
    const uint64_t id = state.definition.id;
    Writer writer(state.definition, HaltOf(state.definition.space).pause);
    ES_RETURN_IF_ERROR(writer.Load(std::move(state), shard_));
    writers_.emplace(id, Entry{std::move(writer), std::move(inherited)});
  }
  for (const auto& [table, records] : saved.records) {
    for (const auto& [job, record] : records) {
      if (!writers_.contains(record.writer)) return DamagedRecord();
    }
  }
  records_.merge(saved.records);
  accepted_steps_.merge(saved.accepted_steps);
  return absl::OkStatus();
}

}  // namespace embedshard::server
