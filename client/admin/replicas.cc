#include "client/admin/replicas.h"

#include <algorithm>
#include <thread>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "client/transport/discovery.h"
#include "embedshard/v1/replica.pb.h"
#include "embedshard/v1/shard.pb.h"

namespace embedshard::client {
namespace {

constexpr std::chrono::milliseconds kRecheck(20);
constexpr std::chrono::milliseconds kQuickQuestion(1000);

// OK if every copy is in step. A shard with one copy always is.
absl::Status CheckReplicated(const std::vector<CopyStatus>& copies) {
  for (const auto& [address, info] : copies) {
    if (info.ok() && info->in_step) continue;
    const std::string why =
        !info.ok() ? absl::StrCat("does not answer: ", info.status().message())
                   : absl::StrCat("is ", NameOf(info->role), info->problem.empty() ? "" : ", and ",
                                  info->problem);
    return absl::UnavailableError(absl::StrFormat("the copy at %s %s", address, why));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Switchover(Session& session, int shard) {
  if (shard < 0 || shard >= session.shard_count()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("got shard %d, want 0 to %d", shard, session.shard_count() - 1));
  }
  const auto reach_primary = [&] {
    return session.CallOne<v1::ShardInfo>(shard, "Shard/GetShardInfo", v1::GetShardInfoRequest())
        .status();
  };
  if (session.transport().copies(shard) == 1) {
    return absl::FailedPreconditionError(
        absl::StrCat(session.transport().label(shard),
                     " has only one address; give all of its copies, as in a:7470|b:7470"));
  }
  ES_RETURN_IF_ERROR(reach_primary());
  ES_ASSIGN_OR_RETURN(const v1::ReplicaInfo info,
                      session.CallOne<v1::ReplicaInfo>(shard, "Replicas/GetReplicaInfo",
                                                       v1::GetReplicaInfoRequest()));
  v1::SwitchoverRequest request;
  request.set_term(info.record().term());
  ES_RETURN_IF_ERROR(
      session.CallOne<v1::SwitchoverResponse>(shard, "Replicas/Switchover", request).status());
  return reach_primary();
}

absl::Status WaitUntilReplicated(Session& session, std::chrono::milliseconds timeout) {
  const Clock::time_point start = Clock::now();
  while (true) {
    absl::Status status;
    for (const std::vector<CopyStatus>& copies : AskCopies(session.transport(), kQuickQuestion)) {
      status.Update(CheckReplicated(copies));
    }
    if (status.ok()) return status;
    ES_RETURN_IF_ERROR(session.context().CheckNotInterrupted());
    if (std::chrono::floor<std::chrono::milliseconds>(Clock::now() - start) >= timeout) {
      return absl::DeadlineExceededError(
          absl::StrFormat("after %d ms, %s", timeout.count(), status.message()));
    }
    std::this_thread::sleep_for(kRecheck);
  }
}

}  // namespace embedshard::client
