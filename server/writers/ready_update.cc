#include "server/writers/ready_update.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "table/checks.h"
#include "wire/shortage.h"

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

absl::Status CheckSize(const UpdateOp& op) {
  int64_t size = 0;
  for (const kernels::Feature& feature : op.features) {
    size += std::max(feature.ids.size(), feature.outputs());
  }
  if (size < kernels::kMaxBatchSize) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the ranks sent %d ids or bags, want fewer than %d on a shard; use more shards", size,
      kernels::kMaxBatchSize));
}

// One op with the features of all the parts, whose memory it shares.
absl::StatusOr<UpdateOp> Join(std::span<const Part> parts) {
  UpdateOp merged;
  std::map<const TablePartition*, int32_t> slots;
  std::vector<int> first_ranks;  // For each table, the rank that brought it.
  for (const Part& part : parts) {
    const UpdateOp& op = part.op;
    for (size_t i = 0; i < op.tables.size(); ++i) {
      const auto [entry, fresh] = slots.try_emplace(op.tables[i].get(), merged.tables.size());
      if (fresh) {
        merged.tables.push_back(op.tables[i]);
        merged.learning_rates.push_back(op.learning_rates[i]);
        merged.gradient_scales.push_back(op.gradient_scales[i]);
        first_ranks.push_back(part.rank);
      }
      const int32_t slot = entry->second;
      absl::Status same = CheckEqual("lr", merged.learning_rates[slot], first_ranks[slot],
                                     op.learning_rates[i], part.rank);
      same.Update(CheckEqual("gradient_scale", merged.gradient_scales[slot], first_ranks[slot],
                             op.gradient_scales[i], part.rank));
      ES_RETURN_IF_ERROR(InTable(op.tables[i]->name(), same));
    }
    for (kernels::Feature feature : op.features) {
      feature.table = slots[op.tables[feature.table].get()];
      merged.features.push_back(feature);
    }
    merged.gradients.insert(merged.gradients.end(), op.gradients.begin(), op.gradients.end());
    merged.runs.insert(merged.runs.end(), op.runs.begin(), op.runs.end());
    merged.memory.insert(merged.memory.end(), op.memory.begin(), op.memory.end());
    merged.claims.insert(merged.claims.end(), op.claims.begin(), op.claims.end());
    merged.promises.insert(merged.promises.end(), op.promises.begin(), op.promises.end());
  }
  return merged;
}

// Uses up the parts' ops.
absl::StatusOr<UpdateOp> Merge(std::span<Part> parts, size_t divisor) {
  absl::StatusOr<UpdateOp> merged = parts.size() == 1 ? std::move(parts[0].op) : Join(parts);
  ES_RETURN_IF_ERROR(merged.status());
  ES_RETURN_IF_ERROR(CheckSize(*merged));
  for (float& scale : merged->gradient_scales) scale /= static_cast<float>(divisor);
  return merged;
}

absl::Status Revise(std::span<const Part::Revision> revisions, UpdateOp& op) {
  for (size_t i = 0; i < op.tables.size(); ++i) {
    const std::string& name = op.tables[i]->name();
    const auto found = std::ranges::equal_range(revisions, name, {}, &Part::Revision::table);
    if (found.empty()) continue;
    op.learning_rates[i] = found.front().lr.value_or(op.learning_rates[i]);
    op.gradient_scales[i] *= found.front().gradient_scale;
    ES_RETURN_IF_ERROR(InTable(name, CheckGradientScale(op.gradient_scales[i])));
  }
  return absl::OkStatus();
}

absl::StatusOr<Outcome> Stage(UpdateOp& op, bool want_norms, Shard& shard, Timing& timing) {
  std::vector<double> norms;
  ES_RETURN_IF_ERROR(shard.Stage(op, want_norms ? &norms : nullptr, timing));
  Outcome outcome{.kind = Outcome::Kind::kStaged};
  for (size_t i = 0; i < norms.size(); ++i) {
    const double scale = op.gradient_scales[i];
    outcome.squared_norms.push_back(
        {op.tables[i]->name(), norms[i] * scale * scale, op.tables[i]->partition()});
  }
  return outcome;
}

bool MayBeFull(const UpdateOp& op) {
  return !op.staged &&
         std::ranges::any_of(op.tables, [](const std::shared_ptr<TablePartition>& table) {
           return table->definition().may_refuse();
         });
}

absl::StatusOr<Outcome> Decide(ReadyUpdate& update, Shard& shard, Timing& timing) {
  std::vector<Part> parts = std::move(update.parts);
  std::optional<UpdateOp> op = std::exchange(update.staged, std::nullopt);
  const size_t ranks = parts.size();
  std::erase_if(parts, [](const Part& part) { return part.kind == Kind::kIdle; });
  if (parts.empty() || std::ranges::count(parts, Kind::kSkip, &Part::kind) > 0) {
    return Outcome{.kind = Outcome::Kind::kSkipped};
  }
  AgreeOnStaging(parts);
  ES_RETURN_IF_ERROR(CheckAlike(parts, op.has_value()));
  if (parts[0].kind == Kind::kWrite && parts[0].hold) {
    update.ends_step = false;
    update.staged.emplace();
    update.holding = Holding::kAfterApply;
    update.writes = std::move(parts[0].writes);
    return Outcome{.kind = Outcome::Kind::kStaged};
  }
  if (parts[0].kind == Kind::kWrite || !update.writes.empty()) {
    std::vector<RowsOp>& writes = update.writes.empty() ? parts[0].writes : update.writes;
    ES_RETURN_IF_ERROR(shard.Write(writes, timing));
    if (!update.writes.empty()) update.commit.emplace();
    for (const RowsOp& write : writes) update.changed.push_back(write.tables[0]);
    return Outcome{.kind = Outcome::Kind::kApplied};
  }

  std::optional<UpdateOp> as_staged = op;
  if (op) {
    ES_RETURN_IF_ERROR(Revise(parts[0].revisions, *op));
  } else {
    size_t divisor = 1;
    if (parts[0].reduction == Part::Reduction::kMean) divisor = ranks;
    if (parts[0].reduction == Part::Reduction::kMeanOfActive) divisor = parts.size();
    ES_ASSIGN_OR_RETURN(op, Merge(parts, divisor));
  }
  const bool hold = std::ranges::all_of(parts, &Part::hold);
  if (hold && parts[0].kind == Kind::kApply) {
    // If it kept its share of the bytes in flight, two full shards could wait for each other.
    op->claims.clear();
    update.ends_step = false;
    update.staged = std::move(op);
    update.holding = Holding::kAfterApply;
    return Outcome{.kind = Outcome::Kind::kStaged};
  }
  if (parts[0].kind == Kind::kStage) {
    update.ends_step = false;
    update.holding = hold ? Holding::kAfterStage : Holding::kNone;
    const bool want_norms = std::ranges::any_of(parts, &Part::want_norms);
    ES_ASSIGN_OR_RETURN(Outcome outcome, Stage(*op, want_norms, shard, timing));
    update.staged = std::move(op);
    return outcome;
  }
  const absl::Status status = shard.Update(*op, timing);
  if (absl::IsResourceExhausted(status) && shard.id().count > 1 && !MayBeFull(*op)) {
    update.staged = std::move(as_staged);
    return RetryIfShort(status);
  }
  ES_RETURN_IF_ERROR(status);
  if (update.holding != Holding::kNone) update.commit = parts[0].revisions;
  update.changed = std::move(op->tables);
  return Outcome{.kind = Outcome::Kind::kApplied};
}

}  // namespace

void CarryOut(ReadyUpdate& update, Shard& shard) {
  Timing timing;
  absl::StatusOr<Outcome> outcome = Decide(update, shard, timing);
  update.outcome = outcome.ok() ? *std::move(outcome) : Outcome{.error = outcome.status()};
  update.outcome.timing = timing;
}

}  // namespace embedshard::server
