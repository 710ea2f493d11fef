#include "server/ballot.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/status_macros.h"
#include "proto/shortage.h"
#include "proto/table_checks.h"

namespace embedshard::server {
namespace {

using Kind = Part::Kind;

absl::Status Disagreement(const Part& first, const Part& second, const char* subject) {
  return absl::InvalidArgumentError(
      absl::StrFormat("ranks %d and %d disagree on %s", first.rank, second.rank, subject));
}

absl::Status CheckEqual(const char* what, float first, int first_rank, float second,
                        int second_rank) {
  if (first == second) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %.9g on rank %d but %.9g on rank %d; the ranks must agree", what,
                      first, first_rank, second, second_rank));
}

// A rank whose lookups left it no room has the update staged, if all the ranks allow that.
void AgreeOnStaging(std::span<Part> parts) {
  if (!std::ranges::all_of(parts, &Part::may_stage)) return;
  if (std::ranges::count(parts, Kind::kStage, &Part::kind) == 0) return;
  for (Part& part : parts) {
    if (part.kind == Kind::kApply) part.kind = Kind::kStage;
  }
}

absl::Status CheckAlike(std::span<const Part> parts, bool staged) {
  for (const Part& part : parts) {
    if (staged != (part.kind == Kind::kCommit)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "rank %d %s", part.rank,
          staged ? "sent a new update before deciding the staged one, and both are dropped"
                 : "commits, but no update is staged"));
    }
    if (part.kind != parts[0].kind) return Disagreement(parts[0], part, "whether to stage");
    if (part.reduction != parts[0].reduction) return Disagreement(parts[0], part, "the reduction");
    if (part.revisions != parts[0].revisions) {
      return Disagreement(parts[0], part, "the lr or gradient_scale to commit with");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSize(const UpdateJob& job) {
  int64_t size = 0;
  for (const kernels::Feature& feature : job.features) {
    size += std::max(feature.ids.size(), feature.outputs());
  }
  if (size < kernels::kMaxBatchSize) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the ranks sent %d ids or bags, want fewer than %d on a shard; use more shards", size,
      kernels::kMaxBatchSize));
}

// One job with the features of all the parts, whose memory it shares.
absl::StatusOr<UpdateJob> Merge(std::span<const Part> parts, size_t divisor) {
  UpdateJob merged;
  if (parts.size() == 1) merged.batch = parts[0].job.batch;
  std::map<const Table*, int32_t> slots;
  std::vector<int> first_ranks;  // For each table, the rank that brought it.
  for (const Part& part : parts) {
    const UpdateJob& job = part.job;
    for (size_t i = 0; i < job.tables.size(); ++i) {
      const auto [entry, fresh] = slots.try_emplace(job.tables[i].get(), merged.tables.size());
      if (fresh) {
        merged.tables.push_back(job.tables[i]);
        merged.learning_rates.push_back(job.learning_rates[i]);
        merged.gradient_scales.push_back(job.gradient_scales[i]);
        first_ranks.push_back(part.rank);
      }
      const int32_t slot = entry->second;
      absl::Status same = CheckEqual("lr", merged.learning_rates[slot], first_ranks[slot],
                                     job.learning_rates[i], part.rank);
      same.Update(CheckEqual("gradient_scale", merged.gradient_scales[slot], first_ranks[slot],
                             job.gradient_scales[i], part.rank));
      ES_RETURN_IF_ERROR(InTable(job.tables[i]->name(), same));
    }
    for (kernels::Feature feature : job.features) {
      feature.table = slots[job.tables[feature.table].get()];
      merged.features.push_back(feature);
    }
    merged.gradients.insert(merged.gradients.end(), job.gradients.begin(), job.gradients.end());
    merged.memory.insert(merged.memory.end(), job.memory.begin(), job.memory.end());
    merged.claims.insert(merged.claims.end(), job.claims.begin(), job.claims.end());
    merged.promises.insert(merged.promises.end(), job.promises.begin(), job.promises.end());
  }
  ES_RETURN_IF_ERROR(CheckSize(merged));
  for (float& scale : merged.gradient_scales) scale /= static_cast<float>(divisor);
  return merged;
}

absl::Status Revise(std::span<const Part::Revision> revisions, UpdateJob& job) {
  for (size_t i = 0; i < job.tables.size(); ++i) {
    const std::string& name = job.tables[i]->name();
    const auto found = std::ranges::equal_range(revisions, name, {}, &Part::Revision::table);
    if (found.empty()) continue;
    job.learning_rates[i] = found.front().lr.value_or(job.learning_rates[i]);
    job.gradient_scales[i] *= found.front().gradient_scale;
    ES_RETURN_IF_ERROR(InTable(name, CheckGradientScale(job.gradient_scales[i])));
  }
  return absl::OkStatus();
}

absl::StatusOr<Outcome> Stage(UpdateJob& job, bool want_norms, Shard& shard, Timing& timing) {
  std::vector<double> norms;
  ES_RETURN_IF_ERROR(shard.Stage(job, want_norms ? &norms : nullptr, timing));
  Outcome outcome{.kind = Outcome::Kind::kStaged};
  for (size_t i = 0; i < norms.size(); ++i) {
    const double scale = job.gradient_scales[i];
    outcome.squared_norms.emplace_back(job.tables[i]->name(), norms[i] * scale * scale);
  }
  return outcome;
}

bool MayBeFull(const UpdateJob& job) {
  return !job.staged && std::ranges::any_of(job.tables, [](const std::shared_ptr<Table>& table) {
    return table->definition().may_refuse();
  });
}

absl::StatusOr<Outcome> Decide(Ballot& ballot, Shard& shard, Timing& timing) {
  std::vector<Part> parts = std::move(ballot.parts);
  std::optional<UpdateJob> job = std::exchange(ballot.staged, std::nullopt);
  const size_t ranks = parts.size();
  std::erase_if(parts, [](const Part& part) { return part.kind == Kind::kIdle; });
  if (parts.empty() || std::ranges::count(parts, Kind::kSkip, &Part::kind) > 0) {
    return Outcome{.kind = Outcome::Kind::kSkipped};
  }
  AgreeOnStaging(parts);
  ES_RETURN_IF_ERROR(CheckAlike(parts, job.has_value()));
  if (parts[0].kind == Kind::kWrite) {
    ES_RETURN_IF_ERROR(shard.Write(parts[0].write, timing));
    ballot.changed = parts[0].write.tables;
    return Outcome{.kind = Outcome::Kind::kApplied};
  }

  std::optional<UpdateJob> as_staged = job;
  if (job) {
    ES_RETURN_IF_ERROR(Revise(parts[0].revisions, *job));
  } else {
    size_t divisor = 1;
    if (parts[0].reduction == Part::Reduction::kMean) divisor = ranks;
    if (parts[0].reduction == Part::Reduction::kMeanOfActive) divisor = parts.size();
    ES_ASSIGN_OR_RETURN(job, Merge(parts, divisor));
  }
  if (parts[0].kind == Kind::kStage) {
    ballot.ends_step = false;
    const bool want_norms = std::ranges::any_of(parts, &Part::want_norms);
    ES_ASSIGN_OR_RETURN(Outcome outcome, Stage(*job, want_norms, shard, timing));
    ballot.staged = std::move(job);
    return outcome;
  }
  const absl::Status status = shard.Update(*job, timing);
  if (absl::IsResourceExhausted(status) && shard.id().count > 1 && !MayBeFull(*job)) {
    ballot.staged = std::move(as_staged);
    return RetryIfShort(status);
  }
  ES_RETURN_IF_ERROR(status);
  ballot.changed = job->tables;
  return Outcome{.kind = Outcome::Kind::kApplied};
}

}  // namespace

void CarryOut(Ballot& ballot, Shard& shard) {
  Timing timing;
  absl::StatusOr<Outcome> outcome = Decide(ballot, shard, timing);
  ballot.outcome = outcome.ok() ? *std::move(outcome) : Outcome{.error = outcome.status()};
  ballot.outcome.timing = timing;
}

}  // namespace embedshard::server
