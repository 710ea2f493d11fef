#include "client/update/healing.h"

#include <algorithm>
#include <map>
#include <thread>
#include <tuple>

#include "base/status_macros.h"
#include "client/carriers/interruption.h"
#include "embedshard/v1/shard.pb.h"

namespace embedshard::client {
namespace {

constexpr std::chrono::milliseconds kRecheck(2);

using Updates = std::map<HoldName, v1::HeldUpdate>;

HoldName KeyOf(const v1::HeldUpdate& update) {
  return {update.writer(), update.first_rank(), update.number()};
}

// Adds what the shards know to `updates`, and returns all that they hold.
absl::StatusOr<Updates> Tell(Session& session, v1::HealRequest::Action action, Updates& updates) {
  auto request = session.NewRequest<v1::HealRequest>();
  request.set_action(action);
  for (const auto& [key, update] : updates) *request.add_updates() = update;
  const auto replies = session.Broadcast<v1::HealResponse>("Shard/Heal", request);
  ES_RETURN_IF_ERROR(FirstError(replies));
  Updates held;
  for (const auto& reply : replies) {
    for (const v1::HeldUpdate& update : reply->held()) held.emplace(KeyOf(update), update);
    for (const v1::HeldUpdate& update : reply->known()) {
      const auto own = updates.find(KeyOf(update));
      if (own == updates.end()) continue;
      if (update.ended()) own->second.set_ended(true);
      if (update.has_commit()) *own->second.mutable_commit() = update.commit();
    }
  }
  return held;
}

// Returns the held updates whose fate is known. Those with no commit can never have one.
absl::StatusOr<Updates> FindDecided(Session& session, const std::set<HoldName>& overdue) {
  Updates decided;
  if (!session.holds_updates()) return decided;
  ES_ASSIGN_OR_RETURN(Updates held, Tell(session, v1::HealRequest::ASK, decided));
  if (held.empty()) return decided;
  ES_RETURN_IF_ERROR(Tell(session, v1::HealRequest::ASK, held).status());
  Updates abandoned;
  for (const auto& entry : held) {
    if (entry.second.has_commit()) {
      decided.insert(entry);
    } else if (entry.second.ended() || overdue.contains(entry.first)) {
      abandoned.insert(entry);
    }
  }
  // A commit may still be on its way to a shard on which the writer has not ended.
  if (!abandoned.empty()) {
    ES_RETURN_IF_ERROR(Tell(session, v1::HealRequest::END, abandoned).status());
  }
  decided.merge(abandoned);
  return decided;
}

}  // namespace

absl::StatusOr<std::set<HoldName>> ListHolds(Session& session) {
  Updates none;
  ES_ASSIGN_OR_RETURN(const Updates held, Tell(session, v1::HealRequest::ASK, none));
  std::set<HoldName> names;
  for (const auto& [name, update] : held) names.insert(name);
  return names;
}

absl::Status Heal(Session& session, const std::set<HoldName>& overdue) {
  ES_ASSIGN_OR_RETURN(Updates decided, FindDecided(session, overdue));
  const Clock::time_point start = Clock::now();
  const FleetOptions& options = session.options();
  for (Interruption interrupted(options.interrupted); !decided.empty();) {
    ES_ASSIGN_OR_RETURN(const Updates held, Tell(session, v1::HealRequest::SETTLE, decided));
    session.context().NoteChange();
    std::erase_if(decided, [&](const auto& entry) { return !held.contains(entry.first); });
    if (decided.empty()) break;
    if (interrupted()) return Interrupted();
    if (std::chrono::ceil<std::chrono::milliseconds>(Clock::now() - start) >
        std::max(options.timeout, options.retry_timeout)) {
      return absl::DeadlineExceededError(
          "a shard has not applied an update that another client left unfinished; it is paused, or "
          "short of memory");
    }
    std::this_thread::sleep_for(kRecheck);
  }
  return absl::OkStatus();
}

absl::Status HealUnderLease(Session& session) {
  ES_ASSIGN_OR_RETURN(Updates decided, FindDecided(session, {}));
  if (decided.empty()) return absl::OkStatus();
  return Tell(session, v1::HealRequest::SETTLE, decided).status();
}

}  // namespace embedshard::client
