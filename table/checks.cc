#include "table/checks.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/batch.h"
#include "kernels/rules/update_rule.h"
#include "table/optimizers.h"
#include "table/row_field.h"

namespace embedshard {
namespace {

constexpr size_t kMaxNameLength = 255;
// Keeps the bytes of the widest table within 63 bits.
constexpr int64_t kMaxTableRows = int64_t{1} << 46;
// No normal initial value is further than this many standard deviations from the mean.
constexpr float kNormalReach = 6;

template <typename Value>
absl::Status Require(bool holds, const char* field, const Value& value, absl::string_view want) {
  if (holds) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(field, " is ", value, ", want ", want));
}

absl::Status RequireNotNegative(const char* field, float value) {
  return Require(std::isfinite(value) && value >= 0, field, value, "a finite value of at least 0");
}

absl::Status CheckOptimizer(const Optimizer& optimizer) {
  using enum OptimizerSetting::Range;
  ES_RETURN_IF_ERROR(Require(static_cast<size_t>(optimizer.kind) < OptimizerKinds().size(),
                             "optimizer.kind", static_cast<int>(optimizer.kind),
                             "one of Optimizer::Kind"));
  for (const auto& [name, member, range] : kOptimizerSettings) {
    const std::string field = absl::StrCat("optimizer.", name);
    const float value = optimizer.*member;
    ES_RETURN_IF_ERROR(Require(range != kPositive || (std::isnormal(value) && value > 0),
                               field.c_str(), value, "a positive value"));
    ES_RETURN_IF_ERROR(Require(range != kBelowOne || (value >= 0 && value < 1), field.c_str(),
                               value, "a value in [0, 1)"));
    ES_RETURN_IF_ERROR(RequireNotNegative(field.c_str(), value));
  }
  return absl::OkStatus();
}

std::string TextOf(float value) { return absl::StrFormat("%.9g", value == 0 ? 0.0F : value); }

std::string TextOf(const Initializer& init) {
  if (init.kind == Initializer::Kind::kConstant) {
    return absl::StrCat("constant(", TextOf(init.first), ")");
  }
  return absl::StrCat(init.kind == Initializer::Kind::kUniform ? "uniform(" : "normal(",
                      TextOf(init.first), ", ", TextOf(init.second), ")");
}

absl::Status CheckInitializer(const Initializer& init, DType dtype) {
  const auto fits = [&](float value) { return std::abs(value) <= kernels::LargestValue(dtype); };
  bool good = fits(init.first);
  std::string want = absl::StrCat("values that ", NameOf(dtype), " can hold");
  if (init.kind == Initializer::Kind::kUniform) {
    good &= fits(init.second) && init.first <= init.second && !std::isinf(init.second - init.first);
    want += ", the lower bound first";
  } else if (init.kind == Initializer::Kind::kNormal) {
    good &= init.second >= 0 && fits(std::abs(init.first) + kNormalReach * init.second);
    want += ", and a standard deviation of at least 0";
  }
  return Require(good, "init", TextOf(init), want);
}

absl::Status RequireRange(const char* field, int64_t value, int64_t lowest, int64_t highest) {
  return Require(value >= lowest && value <= highest, field, value,
                 absl::StrCat(lowest, " to ", highest));
}

absl::Status CheckIdSpace(const TableDefinition& d) {
  if (d.keys) {
    ES_RETURN_IF_ERROR(Require(d.rows == 0, "rows", d.rows, "none in a table with a capacity"));
    ES_RETURN_IF_ERROR(RequireRange("capacity", d.keys->capacity, 1, kMaxTableRows));
    ES_RETURN_IF_ERROR(RequireRange("admit_after", d.keys->admit_after, 1, INT32_MAX));
    return RequireRange("time_to_live", d.keys->time_to_live, 0, INT32_MAX);
  }
  ES_RETURN_IF_ERROR(RequireRange("rows", d.rows, 1, kMaxTableRows));
  const int64_t padding = d.padding_id.value_or(0);
  return Require(padding >= 0 && padding < d.rows, "padding_id", padding,
                 absl::StrCat("an id in [0, ", d.rows, ")"));
}

absl::Status CheckFields(const TableDefinition& d) {
  ES_RETURN_IF_ERROR(CheckIdSpace(d));
  ES_RETURN_IF_ERROR(RequireRange("dim", d.dim, 1, kMaxDim));
  const int64_t budget = d.gpu_budget_bytes.value_or(0);
  ES_RETURN_IF_ERROR(Require(budget >= 0, "gpu_budget_bytes", budget, "at least 0"));
  ES_RETURN_IF_ERROR(CheckOptimizer(d.optimizer));
  return CheckInitializer(d.init, d.dtype);
}

// Each field's name and value. Two values have the same text only if they are equal.
std::vector<std::pair<std::string, std::string>> Described(const TableDefinition& d) {
  const Optimizer& o = d.optimizer;
  const Keys keys = d.keys.value_or(Keys());
  std::vector<std::pair<std::string, std::string>> fields = {
      {"capacity", d.keys ? absl::StrCat(keys.capacity) : "none"},
      {"when_full", NameOf(keys.when_full)},
      {"admit_after", absl::StrCat(keys.admit_after)},
      {"time_to_live", absl::StrCat(keys.time_to_live)},
      {"unknown_as_zeros", keys.unknown_as_zeros ? "true" : "false"},
      {"gpu_budget_bytes", d.gpu_budget_bytes ? absl::StrCat(*d.gpu_budget_bytes) : "none"},
      {"rows", absl::StrCat(d.rows)},
      {"dim", absl::StrCat(d.dim)},
      {"dtype", NameOf(d.dtype)},
      {"padding_id", d.padding_id ? absl::StrCat(*d.padding_id) : "none"},
      {"sharding", NameOf(d.sharding)},
      {"init", TextOf(d.init)},
      {"seed", absl::StrCat(d.seed)},
      {"optimizer.kind", NameOf(o.kind)}};
  for (const OptimizerSetting& setting : kOptimizerSettings) {
    fields.emplace_back(absl::StrCat("optimizer.", setting.name), TextOf(o.*setting.value));
  }
  fields.emplace_back("optimizer.weight_decay_mode", NameOf(o.weight_decay_mode));
  return fields;
}

}  // namespace

absl::Status InTable(const std::string& name, const absl::Status& status) {
  if (status.ok()) return status;
  // The name may be one that was refused for its length or its characters.
  const std::string shown = absl::CHexEscape(name.substr(0, kMaxNameLength));
  return {status.code(), absl::StrCat("table '", shown, "': ", status.message())};
}

absl::Status InFeature(const std::string& table, size_t feature, const absl::Status& status) {
  if (status.ok()) return status;
  return InTable(table, {status.code(), absl::StrCat("feature ", feature, ": ", status.message())});
}

absl::Status CheckFirstStep(int64_t step) { return RequireRange("step", step, 0, INT32_MAX); }

absl::Status CheckName(const std::string& name) {
  if (!name.empty() && name.size() <= kMaxNameLength &&
      std::ranges::all_of(name, absl::ascii_isprint)) {
    return absl::OkStatus();
  }
  return InTable(name, absl::InvalidArgumentError(absl::StrFormat(
                           "want a name of 1 to %d printable ASCII characters", kMaxNameLength)));
}

absl::Status CheckDefinition(const TableDefinition& definition) {
  ES_RETURN_IF_ERROR(CheckName(definition.name));
  return InTable(definition.name, CheckFields(definition));
}

absl::Status CheckGradientScale(float scale) {
  if (std::isfinite(scale)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("gradient_scale is %g, want a finite number", scale));
}

absl::Status CheckLearningRate(float lr) { return RequireNotNegative("lr", lr); }

absl::Status CheckSameDefinition(const TableDefinition& existing, const TableDefinition& wanted) {
  TableDefinition resolved = wanted;
  if (resolved.sharding == Sharding::kAuto) resolved.sharding = existing.sharding;
  resolved.optimizer.lr = existing.optimizer.lr;  // Each update may bring its own.
  const std::vector<Difference> differences = DifferencesOf(existing, resolved);
  if (differences.empty()) return absl::OkStatus();
  const auto& [field, has, wants] = differences[0];
  return InTable(existing.name,
                 absl::AlreadyExistsError(absl::StrFormat(
                     "exists with %s %s, not %s; %sdrop it, or use another name", field, has, wants,
                     CheckAlteration(existing, resolved).ok() ? "alter it, " : "")));
}

std::vector<Difference> DifferencesOf(const TableDefinition& before, const TableDefinition& after) {
  const auto first = Described(before);
  const auto second = Described(after);
  std::vector<Difference> differences;
  for (size_t i = 0; i < first.size(); ++i) {
    if (first[i] != second[i])
      differences.push_back({first[i].first, first[i].second, second[i].second});
  }
  return differences;
}

absl::Status CheckAlteration(const TableDefinition& before, const TableDefinition& after) {
  TableDefinition allowed = before;
  allowed.optimizer = after.optimizer;
  allowed.gpu_budget_bytes = after.gpu_budget_bytes;
  if (!before.keys) allowed.rows = std::max(before.rows, after.rows);
  if (before.keys && after.keys) {
    allowed.keys = after.keys;
    allowed.keys->admit_after = before.keys->admit_after;
  }
  const std::vector<Difference> differences = DifferencesOf(allowed, after);
  if (differences.empty()) return CheckDefinition(after);
  const auto& [field, has, wants] = differences[0];
  return InTable(before.name, absl::InvalidArgumentError(absl::StrFormat(
                                  "its %s cannot be altered from %s to %s%s", field, has, wants,
                                  field == "rows" ? ": they can only grow" : "")));
}

absl::StatusOr<TableDefinition> Altered(const TableDefinition& before, const Alteration& change) {
  const auto refuse = [&](const char* why) {
    return InTable(before.name, absl::InvalidArgumentError(why));
  };
  const bool of_keys =
      change.capacity || change.when_full || change.time_to_live || change.unknown_as_zeros;
  if (!of_keys && !change.rows && !change.optimizer && !change.gpu_budget_bytes && !change.step) {
    return refuse("got nothing to alter");
  }
  if (before.keys && change.rows) return refuse("it is keyed, so alter its capacity, not its rows");
  if (!before.keys && of_keys) {
    return refuse(
        "it has rows, and capacity, when_full, time_to_live and unknown_as_zeros are for keyed "
        "tables");
  }
  ES_RETURN_IF_ERROR(InTable(before.name, CheckFirstStep(change.step.value_or(0))));
  TableDefinition after = before;
  after.rows = change.rows.value_or(before.rows);
  after.optimizer = change.optimizer.value_or(before.optimizer);
  after.gpu_budget_bytes = change.gpu_budget_bytes.value_or(before.gpu_budget_bytes);
  if (std::optional<Keys>& keys = after.keys) {
    keys->capacity = change.capacity.value_or(keys->capacity);
    keys->when_full = change.when_full.value_or(keys->when_full);
    keys->time_to_live = change.time_to_live.value_or(keys->time_to_live);
    keys->unknown_as_zeros = change.unknown_as_zeros.value_or(keys->unknown_as_zeros);
  }
  ES_RETURN_IF_ERROR(CheckDefinition(after));
  ES_RETURN_IF_ERROR(CheckAlteration(before, after));
  return after;
}

}  // namespace embedshard
