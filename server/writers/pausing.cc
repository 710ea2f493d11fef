// WriterRegistry's part in bringing the shards to one step, for a save or a resize.

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "server/writers/writer_registry.h"
#include "wire/limits.h"

namespace embedshard::server {

WriterRegistry::Halt& WriterRegistry::HaltOf(const Namespace& space) {
  return halts_.try_emplace(space, halts_.at(kEveryNamespace)).first->second;
}

std::map<Namespace, Pause> WriterRegistry::pauses() const {
  std::map<Namespace, Pause> all;
  const MutexLock lock(mutex_);
  for (const auto& [space, halt] : halts_) {
    if (halt.pause) all[space] = *halt.pause;
  }
  return all;
}

void WriterRegistry::ExcusePause(const Namespace& space) {
  const std::optional<Clock::time_point> since = std::exchange(HaltOf(space).since, std::nullopt);
  if (!since) return;
  const Clock::time_point now = Clock::now();
  for (auto& [id, entry] : writers_) {
    if (entry.writer.definition().space == space) entry.writer.Excuse(*since, now);
  }
}

std::vector<WriterRegistry::GroupName> WriterRegistry::SetPause(const std::optional<Pause>& pause,
                                                                const Namespace& scope) {
  const MutexLock lock(mutex_);
  HaltOf(scope);
  for (auto& [space, halt] : halts_) {
    if (!Covers(scope, space)) continue;
    halt.pause = pause;
    if (pause && !halt.since) halt.since = Clock::now();
    if (!pause && !draining_) ExcusePause(space);
  }
  std::vector<GroupName> ready;
  for (auto& [id, entry] : writers_) {
    if (!Covers(scope, entry.writer.definition().space)) continue;
    for (const RankGroup& group : entry.writer.groups()) {
      if (!draining_ && group.first_arrival() && entry.writer.Review(group.first_rank())) {
        ready.push_back({id, group.first_rank()});
      }
    }
  }
  return ready;
}

bool WriterRegistry::IsAwaited(const Writer& writer, const RankGroup& group,
                               Clock::time_point now) const {
  // No client retries for longer than the first, and a job takes a rank as dead after the second.
  const std::chrono::milliseconds patience =
      writer.definition().alone() ? std::chrono::milliseconds(wire::kLoneWriterMs / 2)
                                  : writer.definition().timeout;
  return HaltOf(writer).since.value_or(now) - group.finished() < patience &&
         std::ranges::any_of(
             group.changed(), [&](const auto& table) { return shard_.Has(*table); });
}

WriterRegistry::Cut WriterRegistry::CutAt(const Positions& wanted, const Namespace& scope) const {
  Cut cut;
  const Clock::time_point now = Clock::now();
  const MutexLock lock(mutex_);
  const std::optional<Pause>& pause =
      halts_.at(halts_.contains(scope) ? scope : kEveryNamespace).pause;
  for (const auto& [id, entry] : writers_) {
    if (!Covers(scope, entry.writer.definition().space)) continue;
    for (const RankGroup& group : entry.writer.groups()) {
      cut.done &= !group.running();
      if (group.staged() || group.holds()) {
        cut.undecided[{id, group.first_rank()}] = group.number() + 1;
      }
      if (!IsAwaited(entry.writer, group, now)) continue;
      cut.positions[{id, group.first_rank()}] = group.number();
    }
  }
  for (const auto& [key, number] : wanted) {
    const auto entry = writers_.find(key.first);
    const Writer* const writer = entry == writers_.end() ? nullptr : &entry->second.writer;
    const RankGroup* const group = writer == nullptr ? nullptr : writer->FindGroup(key.second);
    if (number <= (group == nullptr ? 1 : group->number())) continue;
    // A lone writer is unknown until its first part has come.
    const bool open =
        group == nullptr ? CheckNotGone(key.first).ok() : writer->IsOpen(*group) || group->holds();
    const bool alone = writer == nullptr || writer->definition().alone();
    cut.done &= !open || !pause || number > pause->LimitOf(key.first, key.second);
    // What a job's ended writer lacks shows in its history, and a lone one has none.
    if (!open && (!alone || writer == nullptr)) continue;
    cut.behind = alone ? "a plain update or write"
                       : absl::StrFormat("an update of job '%s'", writer->definition().job);
  }
  for (const auto& [table, records] : records_) {
    if (!Covers(scope, table->space()) || !shard_.Has(*table)) continue;
    TableRecord& record = cut.tables[table->name()];
    for (const auto& [job, own] : records) {
      record.histories[job].updates += own.history.updates;
      record.histories[job].digest += own.history.digest;
    }
    if (accepted_steps_.contains(table)) record.accepted_step = accepted_steps_.at(table);
  }
  return cut;
}

}  // namespace embedshard::server
