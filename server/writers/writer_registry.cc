#include "server/writers/writer_registry.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "table/checks.h"
#include "wire/limits.h"

namespace embedshard::server {
namespace {

constexpr size_t kMaxJobsOnATable = 64;
constexpr size_t kForgottenWriters = 4096;
constexpr size_t kMaxWriters = 1 << 16;
// How long a lone writer's staged update waits for its decision.
constexpr std::chrono::minutes kLoneTimeout(10);

absl::Status Stopping() { return absl::UnavailableError("the shard is stopping"); }

absl::Status Replaced() {
  return absl::FailedPreconditionError(
      "the writer has been closed: a newer one of the same job was opened on one of its tables, or "
      "they were dropped or restored");
}

bool IsIdle(const RankGroup& group) { return !group.running() && !group.wait() && !group.holds(); }

}  // namespace

void WriterRegistry::Drain() {
  MutexLock lock(mutex_);
  draining_ = true;
  for (auto& [space, halt] : halts_) {
    ExcusePause(space);
    halt.since = Clock::now();
  }
  const auto running = [](const auto& entry) { return entry.second.writer.running(); };
  while (std::ranges::any_of(writers_, running)) finished_.wait(lock);
  for (auto& [id, entry] : writers_) entry.writer.TurnAway(Stopping());
}

void WriterRegistry::TurnAway(const Namespace& scope) {
  const MutexLock lock(mutex_);
  for (auto& [id, entry] : writers_) {
    if (!Covers(scope, entry.writer.definition().space)) continue;
    entry.writer.TurnAway(absl::UnavailableError("the shard's copies are changing"));
  }
}

void WriterRegistry::Clear() {
  TurnAway();
  const MutexLock lock(mutex_);
  writers_.clear();
  records_.clear();
  accepted_steps_.clear();
  forgotten_.clear();
  commits_ = {};
  halts_ = {{kEveryNamespace, {}}};
}

std::vector<WriterRegistry::Lapse> WriterRegistry::FindLapses(Clock::time_point now) const {
  std::vector<Lapse> lapses;
  const MutexLock lock(mutex_);
  if (draining_) return lapses;
  for (const auto& [id, entry] : writers_) {
    const Writer& writer = entry.writer;
    if (HaltOf(writer).pause) continue;
    for (const RankGroup& group : writer.groups()) {
      const GroupName name{id, group.first_rank()};
      const absl::Status late =
          writer.end().ok() ? writer.CheckPatience(group, now) : absl::OkStatus();
      if (!late.ok()) lapses.push_back({name, group.number(), late});
      if (!writer.definition().alone() ||
          now - group.finished() <= std::chrono::milliseconds(wire::kLoneWriterMs)) {
        continue;
      }
      if (!late.ok() || IsIdle(group)) {
        lapses.push_back({name, group.number()});
      } else if (group.holds() && writer.end().ok()) {
        lapses.push_back(
            {name, group.number(), absl::DeadlineExceededError("its commit never came")});
      }
    }
  }
  return lapses;
}

void WriterRegistry::Expire(const Lapse& lapse) {
  const MutexLock lock(mutex_);
  const auto entry = writers_.find(lapse.group.writer);
  if (draining_ || entry == writers_.end() || HaltOf(entry->second.writer).pause) return;
  const RankGroup* const group = entry->second.writer.FindGroup(lapse.group.rank);
  if (group == nullptr || group->running() || group->number() != lapse.number) return;
  if (!lapse.error.ok()) {
    if (entry->second.writer.end().ok()) paces_.NoteTimeout(entry->second.writer, *group);
    entry->second.writer.End(lapse.error);
  } else if (IsIdle(*group)) {
    writers_.erase(entry);
  }
}

void WriterRegistry::Reset(const Namespace& space) {
  const MutexLock lock(mutex_);
  for (auto entry = writers_.begin(); entry != writers_.end();) {
    entry = entry->second.writer.definition().space == space ? Remove(entry) : std::next(entry);
  }
  EraseRecords([&](const TablePartition& table) { return table.space() == space; });
}

WriterRegistry::Entries::iterator WriterRegistry::Remove(Entries::iterator entry) {
  entry->second.writer.End(Replaced());
  Forget(entry->first);
  return writers_.erase(entry);
}

void WriterRegistry::Forget(uint64_t id) {
  if (forgotten_.size() == kForgottenWriters) forgotten_.pop_front();
  forgotten_.push_back(id);
}

absl::Status WriterRegistry::CheckNotGone(uint64_t id) const {
  if (draining_) return Stopping();
  return std::ranges::count(forgotten_, id) > 0 ? Replaced() : absl::OkStatus();
}

absl::Status WriterRegistry::CheckRoom(const WriterDefinition& definition) const {
  for (const auto& [name, table] : definition.tables) {
    const auto records = records_.find(table);
    if (records == records_.end() || records->second.contains(definition.job)) continue;
    if (records->second.size() < kMaxJobsOnATable) continue;
    return InTable(name, absl::ResourceExhaustedError(absl::StrFormat(
                             "it has been opened by %d jobs; keep a job's name from one launch to "
                             "the next",
                             kMaxJobsOnATable)));
  }
  return absl::OkStatus();
}

bool WriterRegistry::Vacate(const WriterDefinition& definition) {
  bool vacant = true;
  for (const auto& [name, table] : definition.tables) {
    const auto record = records_[table].find(definition.job);
    if (record == records_[table].end()) continue;
    Writer& earlier = writers_.at(record->second.writer).writer;
    earlier.End(Replaced());
    vacant &= !earlier.running();
  }
  return vacant;
}

void WriterRegistry::Add(const WriterDefinition& definition) {
  Histories inherited;
  for (const auto& [name, table] : definition.tables) {
    JobRecord& record = records_[table][definition.job];
    record = {definition.id, definition.accept_half_step ? History() : record.history};
    inherited[name] = record.history;
    if (definition.accept_half_step) accepted_steps_[table] = table->counters().step;
  }
  for (auto& [id, entry] : writers_) {
    if (definition.accept_half_step && entry.writer.definition().alone() &&
        entry.writer.definition().space == definition.space) {
      entry.writer.Accept(definition.tables);
    }
  }
  writers_.emplace(definition.id,
                   Entry{Writer(definition, HaltOf(definition.space).pause), std::move(inherited)});
}

void WriterRegistry::ForgetSuperseded() {
  EraseRecords([&](const TablePartition& table) { return !shard_.Has(table); });
  std::set<uint64_t> latest;
  for (const auto& [table, records] : records_) {
    for (const auto& [job, record] : records) latest.insert(record.writer);
  }
  for (auto entry = writers_.begin(); entry != writers_.end();) {
    const Writer& writer = entry->second.writer;
    const auto exists = [&](const auto& table) { return shard_.Has(*table.second); };
    const bool kept = latest.contains(entry->first) || writer.running() ||
                      writer.definition().alone() ||
                      (writer.holds() && std::ranges::any_of(writer.definition().tables, exists));
    entry = kept ? std::next(entry) : Remove(entry);
  }
}

absl::StatusOr<Histories> WriterRegistry::Open(const WriterDefinition& definition, int rank,
                                               uint64_t nonce, uint64_t epoch) {
  MutexLock lock(mutex_);
  if (draining_) return Stopping();
  ForgetSuperseded();
  while (!writers_.contains(definition.id)) {
    ES_RETURN_IF_ERROR(shard_.CheckCurrent(epoch, definition.space));  // As in AddAlone.
    ES_RETURN_IF_ERROR(CheckNotGone(definition.id));
    ES_RETURN_IF_ERROR(CheckRoom(definition));
    if (Vacate(definition)) {
      Add(definition);
    } else {
      finished_.wait(lock);
    }
  }
  Entry& entry = writers_.at(definition.id);
  ES_RETURN_IF_ERROR(entry.writer.Open(definition, rank, nonce));
  return entry.inherited;
}

absl::Status WriterRegistry::AddAlone(const Address& address) {
  // A restore marks the shard before it resets the writers, so none can slip in from before it.
  ES_RETURN_IF_ERROR(shard_.CheckCurrent(address.epoch, address.space));
  ES_RETURN_IF_ERROR(CheckNotGone(address.writer));
  if (!address.alone || address.writer == 0 || address.number < 1 || address.number == INT64_MAX) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "writer %016x has not been opened here; was the shard restarted?", address.writer));
  }
  if (writers_.size() >= kMaxWriters) {
    return absl::UnavailableError(
        absl::StrFormat("the shard has had %d writers in the last hour", kMaxWriters));
  }
  Writer writer({.id = address.writer, .timeout = kLoneTimeout, .space = address.space},
                HaltOf(address.space).pause);
  writer.StartAlone(address.number);
  writers_.emplace(address.writer, Entry{std::move(writer)});
  return absl::OkStatus();
}

bool WriterRegistry::Wants(const Address& address) const {
  const MutexLock lock(mutex_);
  const auto entry = writers_.find(address.writer);
  if (entry == writers_.end()) return address.alone;
  const RankGroup* const group = entry->second.writer.FindGroup(address.rank);
  return entry->second.writer.end().ok() && group != nullptr &&
         group->Expects(address.rank, address.number);
}

Paces::Map WriterRegistry::paces() const {
  const MutexLock lock(mutex_);
  Paces paces = paces_;
  for (const auto& [id, entry] : writers_) {
    const Writer& writer = entry.writer;
    if (writer.end().ok() && !HaltOf(writer).since) paces.NoteWaits(writer, Clock::now());
  }
  return paces.all();
}

std::vector<WriterRegistry::GroupName> WriterRegistry::Receive(const Address& address, Part part,
                                                               const Answer& answer) {
  const MutexLock lock(mutex_);
  absl::Status refusal = draining_ ? Stopping() : absl::OkStatus();
  if (!writers_.contains(address.writer)) refusal = AddAlone(address);
  if (!refusal.ok()) {
    answer(refusal);
    return {};
  }
  Writer& writer = writers_.at(address.writer).writer;
  const RankGroup* const group = writer.FindGroup(address.rank);
  if (group != nullptr && group->Expects(address.rank, address.number)) {
    if (group->holding() != Holding::kAfterApply)
      paces_.NotePart(writer, address.rank, Clock::now());
    const absl::Status fits =
        CheckShare(shard_.limits(), group->size(), part.payload_bytes, part.op.id_count());
    if (!fits.ok()) part = {.rank = address.rank, .kind = Part::Kind::kFail, .failure = fits};
  }
  if (!writer.Receive(address.number, std::move(part), answer)) return {};
  return {{address.writer, address.rank}};
}

std::vector<WriterRegistry::GroupName> WriterRegistry::Close(uint64_t id, int rank, bool leave,
                                                             bool settled) {
  const MutexLock lock(mutex_);
  const auto entry = writers_.find(id);
  if (entry == writers_.end()) return {};
  Writer& writer = entry->second.writer;
  if (writer.Close(rank, leave)) return {{id, rank}};
  // No shard can commit without this rank, unless it leaves that to others.
  const RankGroup* const group = writer.FindGroup(rank);
  if (settled && group != nullptr && (!leave || group->size() == 1)) writer.DropStaged(rank);
  return {};
}

WriterRegistry::Decision WriterRegistry::Decide(GroupName group) {
  MutexLock lock(mutex_);
  const auto entry = writers_.find(group.writer);
  if (entry == writers_.end() || draining_) return {};
  Writer& writer = entry->second.writer;
  std::optional<ReadyUpdate> update = writer.TakeReady(group.rank);
  if (!update) return {};
  // A writer that is running is neither forgotten nor replaced.
  lock.unlock();
  CarryOut(*update, shard_);
  lock.lock();
  finished_.notify_all();
  const Decision decision{std::ssize(update->changed),
                          update->staged ? std::ssize(update->staged->tables) : 0};
  const bool recorded = !update->changed.empty() && !writer.definition().alone();
  const RankGroup& own = *writer.FindGroup(group.rank);
  if (update->commit) {
    commits_.Add({group.writer, own.first_rank(), own.number(), false, std::move(update->commit)});
  }
  const uint64_t fingerprint = writer.Finish(group.rank, *update);
  if (!recorded) return decision;
  if (!writer.end().ok()) {
    RecordLate(writer, own, fingerprint);
    return decision;
  }
  for (History* history : HistoriesOf(entry->second, own.changed())) {
    ++history->updates;
    history->digest += fingerprint;
  }
  return decision;
}

std::span<History* const> WriterRegistry::HistoriesOf(
    Entry& entry, std::span<const std::shared_ptr<TablePartition>> tables) {
  Entry::Found& found = entry.found;
  if (std::ranges::equal(found.tables, tables)) return found.histories;
  found = {{tables.begin(), tables.end()}};
  for (const std::shared_ptr<TablePartition>& table : tables) {
    JobRecords& records = records_[table];
    const auto record = records.find(entry.writer.definition().job);
    // There is none if the table has just been dropped, or if this is not its first partition.
    if (record != records.end()) found.histories.push_back(&record->second.history);
  }
  return found.histories;
}

void WriterRegistry::EraseRecords(absl::FunctionRef<bool(const TablePartition&)> unwanted) {
  const auto of_unwanted = [&](const auto& entry) { return unwanted(*entry.first); };
  std::erase_if(accepted_steps_, of_unwanted);
  if (std::erase_if(records_, of_unwanted) == 0) return;
  for (auto& [id, entry] : writers_) entry.found = {};
}

}  // namespace embedshard::server
