#include "server/writers.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/status_macros.h"
#include "proto/limits.h"
#include "proto/table_checks.h"

namespace embedshard::server {
namespace {

constexpr size_t kMaxJobsOnATable = 64;
constexpr size_t kForgottenWriters = 4096;
constexpr size_t kMaxWriters = 1 << 16;
constexpr size_t kMaxPaces = 4096;
// How long a lone writer's staged update waits for its decision.
constexpr std::chrono::minutes kLoneTimeout(10);

absl::Status Stopping() { return absl::UnavailableError("the shard is stopping"); }

absl::Status Replaced() {
  return absl::FailedPreconditionError(
      "the writer has been closed: a newer one of the same job was opened on one of its tables, or "
      "they were dropped or restored");
}

}  // namespace

void Writers::Drain() {
  std::unique_lock lock(mutex_);
  draining_ = true;
  ExcusePause();
  stopped_ = Clock::now();
  finished_.wait(lock, [&] {
    return std::ranges::none_of(writers_,
                                [](auto& entry) { return entry.second.writer.running(); });
  });
  for (auto& [id, entry] : writers_) entry.writer.TurnAway(Stopping());
}

void Writers::Expire(Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  if (pause_ || draining_) return;
  for (auto& [id, entry] : writers_) entry.writer.Expire(now);
  std::erase_if(writers_, [&](const auto& entry) {
    const Writer& writer = entry.second.writer;
    return writer.definition().alone() && !writer.running() && !writer.groups()[0].wait() &&
           now - writer.groups()[0].finished() > std::chrono::milliseconds(wire::kLoneWriterMs);
  });
}

void Writers::Reset() {
  const std::lock_guard lock(mutex_);
  for (auto& [id, entry] : writers_) {
    entry.writer.End(Replaced());
    Forget(id);
  }
  writers_.clear();
  seats_.clear();
  accepted_steps_.clear();
}

void Writers::Forget(uint64_t id) {
  if (forgotten_.size() == kForgottenWriters) forgotten_.pop_front();
  forgotten_.push_back(id);
}

absl::Status Writers::CheckNotGone(uint64_t id) const {
  if (draining_) return Stopping();
  return std::ranges::count(forgotten_, id) > 0 ? Replaced() : absl::OkStatus();
}

absl::Status Writers::CheckRoom(const WriterDefinition& definition) const {
  for (const auto& [name, table] : definition.tables) {
    const auto seats = seats_.find(table);
    if (seats == seats_.end() || seats->second.contains(definition.job)) continue;
    if (seats->second.size() < kMaxJobsOnATable) continue;
    return InTable(name, absl::ResourceExhaustedError(absl::StrFormat(
                             "it has been opened by %d jobs; keep a job's name from one launch to "
                             "the next",
                             kMaxJobsOnATable)));
  }
  return absl::OkStatus();
}

bool Writers::Vacate(const WriterDefinition& definition) {
  bool vacant = true;
  for (const auto& [name, table] : definition.tables) {
    const auto seat = seats_[table].find(definition.job);
    if (seat == seats_[table].end()) continue;
    Writer& earlier = writers_.at(seat->second.writer).writer;
    earlier.End(Replaced());
    vacant &= !earlier.running();
  }
  return vacant;
}

void Writers::Add(const WriterDefinition& definition) {
  Histories inherited;
  for (const auto& [name, table] : definition.tables) {
    Seat& seat = seats_[table][definition.job];
    seat = {definition.id, definition.accept_half_step ? History() : seat.history};
    inherited[name] = seat.history;
    if (definition.accept_half_step) accepted_steps_[table] = table->counters().step;
  }
  for (auto& [id, entry] : writers_) {
    if (definition.accept_half_step && entry.writer.definition().alone()) {
      entry.writer.Accept(definition.tables);
    }
  }
  writers_.emplace(definition.id, Entry{Writer(definition, pause_), std::move(inherited)});
}

void Writers::ForgetUnseated() {
  const auto dropped = [&](const auto& entry) { return !Holds(*entry.first); };
  std::erase_if(seats_, dropped);
  std::erase_if(accepted_steps_, dropped);
  std::set<uint64_t> seated;
  for (const auto& [table, seats] : seats_) {
    for (const auto& [job, seat] : seats) seated.insert(seat.writer);
  }
  for (auto entry = writers_.begin(); entry != writers_.end();) {
    Writer& writer = entry->second.writer;
    if (seated.contains(entry->first) || writer.running() || writer.definition().alone()) {
      ++entry;
      continue;
    }
    writer.End(Replaced());
    Forget(entry->first);
    entry = writers_.erase(entry);
  }
}

absl::StatusOr<Histories> Writers::Open(const WriterDefinition& definition, int rank,
                                        uint64_t nonce, uint64_t epoch) {
  std::unique_lock lock(mutex_);
  if (draining_) return Stopping();
  ForgetUnseated();
  while (!writers_.contains(definition.id)) {
    ES_RETURN_IF_ERROR(shard_.CheckCurrent(epoch));  // As in AddAlone.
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

absl::Status Writers::AddAlone(const Address& address) {
  // A restore marks the shard before it resets the writers, so none can slip in from before it.
  ES_RETURN_IF_ERROR(shard_.CheckCurrent(address.epoch));
  ES_RETURN_IF_ERROR(CheckNotGone(address.writer));
  if (!address.alone || address.writer == 0 || address.number < 1 || address.number == INT64_MAX) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "writer %016x has not been opened here; was the shard restarted?", address.writer));
  }
  if (writers_.size() >= kMaxWriters) {
    return absl::UnavailableError(
        absl::StrFormat("the shard has had %d writers in the last hour", kMaxWriters));
  }
  Writer writer({.id = address.writer, .timeout = kLoneTimeout}, pause_);
  writer.StartAlone(address.number);
  writers_.emplace(address.writer, Entry{std::move(writer)});
  return absl::OkStatus();
}

bool Writers::Wants(const Address& address) const {
  const std::lock_guard lock(mutex_);
  const auto entry = writers_.find(address.writer);
  if (entry == writers_.end()) return address.alone;
  const Group* const group = entry->second.writer.FindGroup(address.rank);
  return entry->second.writer.end().ok() && group != nullptr &&
         group->Expects(address.rank, address.number);
}

void Writers::NotePace(const Writer& writer, const Address& address) {
  const std::pair key(writer.definition().job, address.rank);
  if (writer.definition().alone() || (paces_.size() >= kMaxPaces && !paces_.contains(key))) return;
  const Clock::time_point now = Clock::now();
  Pace& pace = paces_[key];
  ++pace.parts;
  pace.late_seconds += std::chrono::duration<double>(
                           now - writer.FindGroup(address.rank)->first_arrival().value_or(now))
                           .count();
}

std::map<std::pair<std::string, int>, Pace> Writers::paces() const {
  const std::lock_guard lock(mutex_);
  return paces_;
}

void Writers::Receive(const Address& address, Part part, const Answer& answer) {
  std::unique_lock lock(mutex_);
  absl::Status refusal = draining_ ? Stopping() : absl::OkStatus();
  if (!writers_.contains(address.writer)) refusal = AddAlone(address);
  if (!refusal.ok()) {
    answer(refusal);
    return;
  }
  Writer& writer = writers_.at(address.writer).writer;
  const Group* const group = writer.FindGroup(address.rank);
  if (group != nullptr && group->Expects(address.rank, address.number)) {
    NotePace(writer, address);
    const absl::Status fits =
        CheckShare(shard_.limits(), group->size(), part.payload_bytes, part.job.id_count());
    if (!fits.ok()) part = {.rank = address.rank, .kind = Part::Kind::kFail, .failure = fits};
  }
  Run(writer, address.rank, writer.Receive(address.number, std::move(part), answer), lock);
}

void Writers::Close(uint64_t id, int rank, bool leave) {
  std::unique_lock lock(mutex_);
  const auto entry = writers_.find(id);
  if (entry == writers_.end()) return;
  Run(entry->second.writer, rank, entry->second.writer.Close(rank, leave), lock);
}

void Writers::ExcusePause() {
  if (!stopped_) return;
  const Clock::time_point now = Clock::now();
  for (auto& [id, entry] : writers_) entry.writer.Excuse(*stopped_, now);
  stopped_.reset();
}

void Writers::SetPause(std::optional<Pause> pause) {
  std::unique_lock lock(mutex_);
  pause_ = std::move(pause);
  if (pause_ && !stopped_) stopped_ = Clock::now();
  if (!pause_ && !draining_) ExcusePause();
  std::vector<std::pair<uint64_t, int>> waiting;
  for (const auto& [id, entry] : writers_) {
    for (const Group& group : entry.writer.groups()) {
      if (group.first_arrival()) waiting.emplace_back(id, group.first_rank());
    }
  }
  for (const auto& [id, rank] : waiting) {
    const auto entry = writers_.find(id);
    if (entry == writers_.end() || draining_) continue;
    Run(entry->second.writer, rank, entry->second.writer.Proceed(rank), lock);
  }
}

bool Writers::IsAwaited(const Writer& writer, const Group& group, Clock::time_point now) const {
  // No client retries for longer than the first, and a job takes a rank as dead after the second.
  const std::chrono::milliseconds patience =
      writer.definition().alone() ? std::chrono::milliseconds(wire::kLoneWriterMs / 2)
                                  : writer.definition().timeout;
  return stopped_.value_or(now) - group.finished() < patience &&
         std::ranges::any_of(group.changed(), [&](const auto& table) { return Holds(*table); });
}

Writers::Cut Writers::CutAt(const Positions& wanted) const {
  Cut cut;
  const Clock::time_point now = Clock::now();
  const std::lock_guard lock(mutex_);
  for (const auto& [id, entry] : writers_) {
    for (const Group& group : entry.writer.groups()) {
      cut.done &= !group.running();
      if (!IsAwaited(entry.writer, group, now)) continue;
      cut.positions[{id, group.first_rank()}] = group.number();
    }
  }
  for (const auto& [key, number] : wanted) {
    const auto entry = writers_.find(key.first);
    const Writer* const writer = entry == writers_.end() ? nullptr : &entry->second.writer;
    const Group* const group = writer == nullptr ? nullptr : writer->FindGroup(key.second);
    if (number <= (group == nullptr ? 1 : group->number())) continue;
    // A lone writer is unknown until its first part has come.
    const bool open = group == nullptr ? CheckNotGone(key.first).ok() : writer->IsOpen(*group);
    const bool alone = writer == nullptr || writer->definition().alone();
    cut.done &= !open || !pause_ || number > pause_->LimitOf(key.first, key.second);
    // What a job's ended writer lacks shows in its history, and a lone one has none.
    if (!open && (!alone || writer == nullptr)) continue;
    cut.behind = alone ? "a plain update or write"
                       : absl::StrFormat("an update of job '%s'", writer->definition().job);
  }
  for (const auto& [table, seats] : seats_) {
    if (!Holds(*table)) continue;
    TableRecord& record = cut.tables[table->name()];
    for (const auto& [job, seat] : seats) record.histories[job] = seat.history;
    if (accepted_steps_.contains(table)) record.accepted_step = accepted_steps_.at(table);
  }
  return cut;
}

void Writers::Run(Writer& writer, int rank, std::optional<Ballot> ballot,
                  std::unique_lock<std::mutex>& lock) {
  if (!ballot) return;
  // A writer that is running is neither forgotten nor replaced.
  lock.unlock();
  CarryOut(*ballot, shard_);
  lock.lock();
  finished_.notify_all();
  const uint64_t fingerprint = writer.Finish(rank, *ballot);
  if (writer.definition().alone()) return;
  for (const std::shared_ptr<Table>& table : ballot->changed) {
    Seats& seats = seats_[table];
    const auto seat = seats.find(writer.definition().job);
    if (seat == seats.end()) continue;  // The table has just been dropped.
    ++seat->second.history.updates;
    seat->second.history.digest += fingerprint;
  }
}

}  // namespace embedshard::server
