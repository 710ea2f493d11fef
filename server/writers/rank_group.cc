#include "server/writers/rank_group.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"

namespace embedshard::server {
namespace {

// Copies of one part that may wait at once. The oldest is the likeliest to have been given up.
constexpr size_t kMaxRepeats = 8;

}  // namespace

void RankGroup::Receive(int64_t number, Part part, Answer answer) {
  Member& member = members_[part.rank - first_rank_];
  const bool outstanding = !member.answers.empty();
  const bool repeat =
      number == member.sent && (outstanding || member.outcome || (number == number_ && holds()));
  if (!repeat && (!Expects(part.rank, number) || outstanding)) {
    answer(absl::FailedPreconditionError(
        outstanding ? absl::StrFormat("rank %d sent part %d while its part %d is unanswered",
                                      part.rank, number, member.sent)
                    : absl::StrFormat("rank %d sent part %d, want %d", part.rank, number,
                                      member.sent + 1)));
    return;
  }
  if (!repeat && absl::IsUnavailable(part.failure)) {  // It was not read, as it was not expected.
    answer(part.failure);
    return;
  }
  if (!repeat) {
    member.sent = number;
    member.arrived = Clock::now() - std::exchange(waited_, {});
    member.part = std::move(part);
    member.outcome.reset();
  }
  held_ |= member.outcome.has_value();  // A restart may have come since it was first held.
  if (member.answers.size() == kMaxRepeats) {
    member.answers.front()(absl::UnavailableError("later repeats of the part wait in its place"));
    member.answers.erase(member.answers.begin());
  }
  member.answers.push_back(std::move(answer));
}

bool RankGroup::AllHaveSent() const {
  return std::ranges::all_of(members_, [&](auto& m) { return m.left || m.sent >= number_; });
}

void RankGroup::Settle(const Outcome& outcome) {
  for (Member& member : members_) {
    if (member.sent != number_ || member.outcome) continue;
    member.part.reset();
    member.outcome = outcome;
    held_ = true;
  }
}

void RankGroup::Advance(bool ends_step) {
  ++number_;
  steps_ += ends_step ? 1 : 0;
  finished_ = Clock::now();
  waited_ = {};
  changed_.clear();
  refusal_.reset();
}

bool RankGroup::Review(int64_t limit) {
  if (running_) return false;
  const auto current = [&](const Member& member) { return member.sent == number_ && member.part; };
  while (true) {
    for (const Member& member : members_) {
      if (refusal_ || !current(member) || member.part->kind != Part::Kind::kFail) continue;
      const absl::Status& failure = member.part->failure;
      refusal_ = {.error = size() == 1 ? failure
                                       : absl::AbortedError(absl::StrFormat(
                                             "rank %d failed the step: %s", member.part->rank,
                                             failure.message()))};
      DropStaged();
    }
    if (!refusal_) break;
    Settle(*refusal_);
    if (!AllHaveSent()) return false;
    Advance(/*ends_step=*/true);
  }
  return number_ < limit && AllHaveSent() && std::ranges::any_of(members_, current);
}

ReadyUpdate RankGroup::TakeReady() {
  ReadyUpdate update{.staged = std::exchange(staged_, std::nullopt),
                     .holding = holding_,
                     .writes = std::exchange(writes_, {})};
  for (Member& member : members_) {
    update.parts.push_back(std::exchange(member.part, std::nullopt).value_or(Part()));
  }
  running_ = true;
  return update;
}

void RankGroup::Finish(ReadyUpdate& update) {
  running_ = false;
  staged_ = std::exchange(update.staged, std::nullopt);
  holding_ = staged_ ? update.holding : Holding::kNone;
  if (staged_) writes_ = std::move(update.writes);
  if (absl::IsUnavailable(update.outcome.error)) {
    for (Member& member : members_) member.sent = std::min(member.sent, number_ - 1);
    finished_ = Clock::now();  // What is staged has not waited for the ranks.
    return TurnAway(update.outcome.error);
  }
  Settle(update.outcome);
  Advance(update.ends_step);
  changed_ = std::exchange(update.changed, {});
}

void RankGroup::Release() {
  held_ = false;
  for (Member& member : members_) {
    if (!member.outcome) continue;
    for (const Answer& answer : std::exchange(member.answers, {})) answer(*member.outcome);
  }
}

void RankGroup::Commit(const std::vector<Part::Revision>& revisions) {
  for (int i = 0; i < size(); ++i) {
    Member& member = members_[i];
    member.sent = number_;
    member.arrived = Clock::now();
    member.part = {.rank = first_rank_ + i, .kind = Part::Kind::kCommit, .revisions = revisions};
    member.outcome.reset();
  }
}

void RankGroup::DropStaged() {
  staged_.reset();
  writes_.clear();
  holding_ = Holding::kNone;
}

void RankGroup::End(const absl::Status& error) {
  if (!holds()) staged_.reset();
  // It may be held for long, so it keeps only its last claim: the room for its rows.
  if (staged()) staged_->claims.erase(staged_->claims.begin(), staged_->claims.end() - 1);
  for (Member& member : members_) {
    member.part.reset();
    if (member.answers.empty()) continue;
    Outcome outcome = member.outcome.value_or(Outcome());
    outcome.error = error;
    outcome.ended = true;
    member.outcome = std::move(outcome);
  }
  Release();
}

void RankGroup::TurnAway(const absl::Status& error) {
  if (const auto first = first_arrival()) waited_ = Clock::now() - *first;
  for (Member& member : members_) {
    if (member.part) --member.sent;
    member.part.reset();
    for (const Answer& answer : std::exchange(member.answers, {})) answer(error);
  }
}

void RankGroup::Excuse(Clock::time_point from, Clock::time_point to) {
  const auto move = [&](Clock::time_point& time) { time = std::min(time + (to - from), to); };
  move(finished_);
  for (Member& member : members_) move(member.arrived);
}

std::optional<Clock::time_point> RankGroup::first_arrival() const {
  std::optional<Clock::time_point> first;
  for (const Member& member : members_) {
    if (member.part) first = std::min(first.value_or(member.arrived), member.arrived);
  }
  return first;
}

std::optional<Clock::time_point> RankGroup::held_since() const {
  return held_ ? std::optional(finished_) : std::nullopt;
}

std::optional<RankGroup::Wait> RankGroup::wait() const {
  if (running_) return std::nullopt;
  const std::optional<Clock::time_point> since = staged() ? finished_ : first_arrival();
  if (!since) return std::nullopt;
  Wait wait{.since = *since};
  for (int i = 0; i < std::ssize(members_); ++i) {
    if (!members_[i].left && members_[i].sent < number_) wait.ranks.push_back(first_rank_ + i);
  }
  return wait;
}

const Outcome* RankGroup::Recall(int rank, int64_t number) const {
  const Member& member = members_[rank - first_rank_];
  return member.sent == number && member.outcome ? &*member.outcome : nullptr;
}

RankGroup::Saved RankGroup::Save(Clock::time_point stopped, const Shard& shard) const {
  Saved saved{.number = number_,
              .steps = steps_,
              .idle = stopped - finished_,
              .waited = waited_,
              .changed = changed_,
              .refusal = refusal_,
              .staged = staged_,
              .holding = holding_,
              .writes = writes_};
  std::erase_if(saved.changed, [&](const auto& table) { return !shard.Has(*table); });
  for (const Member& member : members_) {
    saved.members.push_back({member.sent, member.left, member.outcome});
  }
  return saved;
}

absl::Status RankGroup::Load(Saved saved, Shard& shard) {
  if (saved.members.size() != members_.size()) return DamagedRecord();
  number_ = saved.number;
  steps_ = saved.steps;
  finished_ = Clock::now() - saved.idle;
  waited_ = saved.waited;
  changed_ = std::move(saved.changed);
  refusal_ = std::move(saved.refusal);
  for (size_t i = 0; i < members_.size(); ++i) {
    members_[i].sent = saved.members[i].sent;
    members_[i].left = saved.members[i].left;
    members_[i].outcome = std::move(saved.members[i].outcome);
  }
  staged_ = std::move(saved.staged);
  holding_ = staged_ ? saved.holding : Holding::kNone;
  writes_ = std::move(saved.writes);
  Timing timing;
  return staged() ? shard.Stage(*staged_, nullptr, timing) : absl::OkStatus();
}

}  // namespace embedshard::server
