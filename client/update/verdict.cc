#include "client/update/verdict.h"

#include <string>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "embedshard/client/fleet.h"

namespace embedshard {
namespace client {
namespace {

// The key of the status payload that MayHaveBeenApplied looks for.
constexpr char kMayHaveBeenApplied[] = "embedshard/may-have-been-applied";

// Adds to an update's error which shards applied it, or may have, and if any then `advice`.
absl::Status ExplainFailure(const absl::Status& error, std::span<const int> applied,
                            std::span<const int> unknown, const char* advice) {
  std::string message(error.message());
  if (applied.empty() && unknown.empty()) {
    return {error.code(), message + "; no shard applied the update"};
  }
  if (!applied.empty()) {
    absl::StrAppend(&message, "; the update was applied on shards [", absl::StrJoin(applied, ", "),
                    "]");
  }
  if (!unknown.empty()) {
    absl::StrAppend(&message, "; the outcome is unknown on shards [", absl::StrJoin(unknown, ", "),
                    "]");
  }
  absl::Status status(error.code(), absl::StrCat(message, "; ", advice));
  status.SetPayload(kMayHaveBeenApplied, absl::Cord());
  return status;
}

}  // namespace

Verdict Judge(const Session& session, std::span<const ShardCall> calls,
              std::span<const v1::PartResponse> replies, bool alone, bool only_holds) {
  Verdict verdict;
  absl::Status refusal;
  std::vector<int> applied;
  std::vector<int> unknown;
  bool alike = true;
  for (int shard = 0; shard < session.shard_count(); ++shard) {
    const v1::PartResponse& reply = replies[shard];
    if (!calls[shard].status.ok()) {
      // A loss says more than the silence of another shard.
      if (absl::IsDataLoss(calls[shard].status)) verdict.error = calls[shard].status;
      verdict.error.Update(calls[shard].status);
      verdict.ends = true;
      if (calls[shard].uncertain && !only_holds) unknown.push_back(shard);
      continue;
    }
    (reply.ended() ? verdict.error : refusal)
        .Update({static_cast<absl::StatusCode>(reply.error_code()),
                 absl::StrCat(session.transport().label(shard), ": ", reply.error_message())});
    verdict.ends |= reply.ended();
    if (reply.outcome() == v1::PartResponse::APPLIED) applied.push_back(shard);
    verdict.partly_staged |= reply.outcome() == v1::PartResponse::STAGED;
    alike &= reply.outcome() == replies[0].outcome();
  }
  verdict.partly_staged &= !verdict.ends && !alike && applied.empty() && !refusal.ok();
  if (!verdict.ends && !alike && !verdict.partly_staged && !alone) {
    verdict = {.error = {applied.empty() ? absl::StatusCode::kFailedPrecondition
                                         : absl::StatusCode::kDataLoss,
                         absl::StrCat("the shards are out of step: ", refusal.message())},
               .ends = true};
  }
  verdict.error.Update(refusal);
  if (!verdict.error.ok()) {
    verdict.error = ExplainFailure(verdict.error, applied, unknown,
                                   alone ? "sending it again could apply it twice"
                                         : "open a new writer, which makes the shards agree");
  }
  return verdict;
}

}  // namespace client

bool MayHaveBeenApplied(const absl::Status& update_status) {
  return update_status.ok() || update_status.GetPayload(client::kMayHaveBeenApplied).has_value();
}

}  // namespace embedshard
