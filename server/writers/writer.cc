#include "server/writers/writer.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "kernels/rules/random.h"
#include "table/checks.h"

namespace embedshard::server {
namespace {

// "rank 3" or "ranks 1, 3". gRPC limits the length of a status.
std::string NameRanks(std::span<const int> ranks) {
  const size_t named = std::min<size_t>(ranks.size(), 32);
  return absl::StrCat(
      ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(ranks.first(named), ", "),
      named < ranks.size() ? absl::StrCat(" and ", ranks.size() - named, " more") : "");
}

absl::Status NotOpen(int rank) {
  return absl::FailedPreconditionError(absl::StrFormat("rank %d of the writer is not open", rank));
}

const char* Difference(const WriterDefinition& a, const WriterDefinition& b) {
  if (a.world_size != b.world_size) return "world_size";
  if (a.job != b.job) return "job";
  if (a.tables != b.tables) return "tables";
  if (a.asynchronous != b.asynchronous) return "synchronous";
  if (a.max_staleness != b.max_staleness) return "max_staleness";
  if (a.timeout != b.timeout) return "timeout";
  if (a.accept_half_step != b.accept_half_step) return "accept_half_step";
  return nullptr;
}

}  // namespace

Writer::Writer(WriterDefinition definition, const std::optional<Pause>& pause)
    : definition_(std::move(definition)), pause_(pause), ranks_(definition_.world_size) {
  const int size = definition_.asynchronous ? 1 : definition_.world_size;
  for (int rank = 0; rank < definition_.world_size; rank += size) groups_.emplace_back(rank, size);
}

bool Writer::running() const { return std::ranges::any_of(groups_, &RankGroup::running); }

bool Writer::holds() const { return std::ranges::any_of(groups_, &RankGroup::holds); }

bool Writer::IsOpen(const RankGroup& group) const {
  return end_.ok() && !(definition_.asynchronous && ranks_[group.first_rank()].closed);
}

const RankGroup* Writer::FindGroup(int rank) const {
  return Has(rank) ? &groups_[definition_.asynchronous ? rank : 0] : nullptr;
}

void Writer::StartAlone(int64_t number) {
  ranks_[0].nonce = definition_.id;
  groups_[0].StartAt(number);
}

absl::Status Writer::Open(const WriterDefinition& definition, int rank, uint64_t nonce) {
  if (const char* field = Difference(definition_, definition)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank %d differs in `%s` from the rank that opened the writer first", rank, field));
  }
  if (!end_.ok()) return absl::FailedPreconditionError(end_.message());
  if (ranks_[rank].nonce != 0 && ranks_[rank].nonce != nonce) {
    return absl::AlreadyExistsError(absl::StrFormat(
        "rank %d has been opened before; give each trainer its own rank, and each launch a new id",
        rank));
  }
  ranks_[rank].nonce = nonce;
  return absl::OkStatus();
}

void Writer::CheckTables(Part& part) {
  if (definition_.alone() || part.op.tables.empty() || part.op.tables == checked_) return;
  for (const std::shared_ptr<TablePartition>& table : part.op.tables) {
    const auto found = definition_.tables.find(table->name());
    if (found != definition_.tables.end() && found->second->instance() == table->instance())
      continue;
    part = {.rank = part.rank,
            .kind = Part::Kind::kFail,
            .failure = InTable(table->name(),
                               absl::InvalidArgumentError("the writer was not opened on it"))};
    return;
  }
  checked_ = part.op.tables;
}

bool Writer::Receive(int64_t number, Part part, Answer answer) {
  const int rank = part.rank;
  if (!Has(rank) || ranks_[rank].nonce == 0 || ranks_[rank].closed) {
    answer(NotOpen(rank));
    return false;
  }
  RankGroup& group = GroupOf(rank);
  if (!end_.ok() && !group.running()) {
    const Outcome* earlier = group.Recall(rank, number);
    answer(earlier != nullptr ? *earlier : Outcome{.error = end_, .ended = true});
    return false;
  }
  CheckTables(part);
  group.Receive(number, std::move(part), std::move(answer));
  return Progress(group);
}

bool Writer::Close(int rank, bool leave) {
  if (!Has(rank) || ranks_[rank].closed || !end_.ok()) return false;
  ranks_[rank].closed = true;
  if (++closed_ranks_ == definition_.world_size) {
    End(absl::FailedPreconditionError("all of the writer's ranks have closed"));
    return false;
  }
  RankGroup& group = GroupOf(rank);
  if (leave || definition_.asynchronous) group.Leave(rank);
  if (definition_.asynchronous && !group.running()) group.End(NotOpen(rank));
  return Progress(group);
}

bool Writer::Commit(int rank, const std::vector<Part::Revision>& revisions) {
  GroupOf(rank).Commit(revisions);
  return Review(rank);
}

void Writer::DropStaged(int rank) {
  if (Has(rank) && !GroupOf(rank).running()) GroupOf(rank).DropStaged();
}

// After the end, the only parts are those that Commit has made.
bool Writer::Review(int rank) {
  return (end_.ok() || GroupOf(rank).holds()) && Progress(GroupOf(rank));
}

bool Writer::Progress(RankGroup& group) {
  const bool ready =
      group.Review(pause_ ? pause_->LimitOf(definition_.id, group.first_rank()) : INT64_MAX);
  Release(group);
  if (std::optional<RankGroup::Wait> wait = closed_ranks_ > 0 ? group.wait() : std::nullopt) {
    std::erase_if(wait->ranks, [&](int rank) { return !ranks_[rank].closed; });
    if (!wait->ranks.empty()) {
      End(absl::FailedPreconditionError(absl::StrCat(
          NameRanks(wait->ranks), " closed the writer while other ranks had steps to take")));
    }
  }
  return ready;
}

std::optional<ReadyUpdate> Writer::TakeReady(int rank) {
  if (!Has(rank) || !Review(rank)) return std::nullopt;
  return GroupOf(rank).TakeReady();
}

uint64_t Writer::Finish(int rank, ReadyUpdate& update) {
  RankGroup& group = GroupOf(rank);
  const uint64_t stream = kernels::Derive(definition_.id, definition_.asynchronous ? rank : 0);
  const uint64_t fingerprint = kernels::Derive(stream, group.number());
  group.Finish(update);
  Release(group);
  if (!end_.ok()) {
    group.End(end_);
  } else if (definition_.asynchronous && ranks_[rank].closed) {
    group.End(NotOpen(rank));
  }
  return fingerprint;
}

std::vector<int> Writer::Laggards(const RankGroup& group) const {
  std::vector<int> ranks;
  if (!definition_.max_staleness || group.staged() || group.holds()) return ranks;
  for (int rank = 0; rank < definition_.world_size; ++rank) {
    const int64_t lead = group.steps() - groups_[rank].steps();
    if (!ranks_[rank].closed && lead > *definition_.max_staleness) ranks.push_back(rank);
  }
  return ranks;
}

void Writer::Release(RankGroup& changed) {
  if (Laggards(changed).empty()) changed.Release();
  if (!definition_.max_staleness) return;
  for (RankGroup& group : groups_) {
    if (group.held_since() && Laggards(group).empty()) group.Release();
  }
}

std::optional<RankGroup::Wait> Writer::WaitOf(const RankGroup& group) const {
  if (const auto since = group.held_since()) return RankGroup::Wait{*since, Laggards(group)};
  return group.wait();
}

absl::Status Writer::CheckPatience(const RankGroup& group, Clock::time_point now) const {
  const std::optional<RankGroup::Wait> wait = WaitOf(group);
  if (!wait || wait->ranks.empty() || now - wait->since < definition_.timeout) {
    return absl::OkStatus();
  }
  return absl::DeadlineExceededError(absl::StrFormat(
      "waited %d ms for %s to %s; restart the job, or raise its timeout if a rank is only slow",
      definition_.timeout.count(), NameRanks(wait->ranks),
      group.staged() ? "commit or skip a staged update" : "take a step"));
}

void Writer::Excuse(Clock::time_point from, Clock::time_point to) {
  for (RankGroup& group : groups_) group.Excuse(from, to);
}

void Writer::Accept(const std::map<std::string, std::shared_ptr<TablePartition>>& tables) {
  const auto accepted = [&](const auto& table) { return tables.contains(table->name()); };
  for (RankGroup& group : groups_) {
    if (std::ranges::any_of(group.changed(), accepted)) group.ForgetChanged();
  }
}

void Writer::TurnAway(const absl::Status& error) {
  for (RankGroup& group : groups_) {
    if (!group.running()) group.TurnAway(error);
  }
}

void Writer::End(const absl::Status& error) {
  if (!end_.ok()) return;
  end_ = error;
  for (RankGroup& group : groups_) {
    if (!group.running()) group.End(end_);
  }
}

Writer::Saved Writer::Save(Clock::time_point stopped, const Shard& shard) const {
  Saved saved{.definition = definition_, .ranks = ranks_, .end = end_};
  std::erase_if(saved.definition.tables,
                [&](const auto& entry) { return !shard.Has(*entry.second); });
  for (const RankGroup& group : groups_) saved.groups.push_back(group.Save(stopped, shard));
  return saved;
}

absl::Status Writer::Load(Saved saved, Shard& shard) {
  if (saved.ranks.size() != ranks_.size() || saved.groups.size() != groups_.size()) {
    return DamagedRecord();
  }
  end_ = saved.end;
  ranks_ = std::move(saved.ranks);
  closed_ranks_ = static_cast<int>(std::ranges::count(ranks_, true, &Rank::closed));
  for (size_t i = 0; i < groups_.size(); ++i) {
    ES_RETURN_IF_ERROR(groups_[i].Load(std::move(saved.groups[i]), shard));
  }
  return absl::OkStatus();
}

}  // namespace embedshard::server
