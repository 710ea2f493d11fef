// The commands that change one table, and look into it.
#include <array>
#include <initializer_list>
#include <tuple>
#include <type_traits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "client/cli/commands.h"
#include "client/cli/text.h"
#include "table/checks.h"
#include "table/optimizers.h"
#include "table/row_field.h"

namespace embedshard::cli {
namespace {

absl::Status Unwanted(const std::string& name, const std::string& text, absl::string_view want) {
  return absl::InvalidArgumentError(absl::StrCat(name, " is '", text, "', want ", want));
}

template <typename Value>
absl::StatusOr<Value> Choose(const std::string& name, const std::string& text,
                             std::initializer_list<Value> choices) {
  std::vector<absl::string_view> words;
  for (const Value choice : choices) {
    if (text == words.emplace_back(NameOf(choice))) return choice;
  }
  return Unwanted(name, text, "one of " + absl::StrJoin(words, ", "));
}

absl::Status SetInOptimizer(const std::string& name, const std::string& text,
                            Optimizer& optimizer) {
  using enum Optimizer::Decay;
  if (name == "weight_decay_mode") {
    ES_ASSIGN_OR_RETURN(optimizer.weight_decay_mode, Choose(name, text, {kNone, kL2, kDecoupled}));
    return absl::OkStatus();
  }
  std::string names = "weight_decay_mode";
  for (const OptimizerSetting& setting : kOptimizerSettings) {
    absl::StrAppend(&names, ", ", setting.name);
    if (name != setting.name) continue;
    return absl::SimpleAtof(text, &(optimizer.*setting.value)) ? absl::OkStatus()
                                                               : Unwanted(name, text, "a number");
  }
  return Unwanted("a setting's name", name, "one of " + names);
}

absl::Status Set(const std::string& name, const std::string& text, const Optimizer& now,
                 Alteration& change) {
  const std::map<std::string, std::optional<int64_t>*> counts = {
      {"rows", &change.rows},
      {"capacity", &change.capacity},
      {"time_to_live", &change.time_to_live},
      {"step", &change.step}};
  if (counts.contains(name) || name == "gpu_budget_bytes") {
    std::optional<int64_t>& count =
        counts.contains(name) ? *counts.at(name) : change.gpu_budget_bytes.emplace();
    if (!counts.contains(name) && text == "none") return absl::OkStatus();
    return absl::SimpleAtoi(text, &count.emplace()) ? absl::OkStatus()
                                                    : Unwanted(name, text, "a whole number");
  }
  if (name == "unknown_as_zeros") {
    return absl::SimpleAtob(text, &change.unknown_as_zeros.emplace())
               ? absl::OkStatus()
               : Unwanted(name, text, "true or false");
  }
  if (name != "when_full")
    return SetInOptimizer(name, text,
                          change.optimizer ? *change.optimizer : change.optimizer.emplace(now));
  using enum WhenFull;
  ES_ASSIGN_OR_RETURN(change.when_full,
                      Choose(name, text, {kRefuse, kEvictLeastRecent, kEvictLeastFrequent}));
  return absl::OkStatus();
}

Line LineOf(const char* name, const Spread& spread) {
  Line line = {name};
  for (const double value :
       {spread.min, spread.p10, spread.median, spread.p90, spread.p99, spread.max})
    line.push_back(absl::StrFormat("%.4g", value));
  return line;
}

absl::Status PrintRow(const Table& table, int64_t id) {
  const TableDefinition& definition = table.definition();
  std::map<RowField, std::vector<float>> fields;
  std::array<std::optional<MatrixView>, kRowFields.size()> views;
  for (const RowField field : FieldsOf(definition)) {
    std::vector<float>& values = fields[field] =
        std::vector<float>(ShapeOf(field, definition)->width);
    views[static_cast<size_t>(field)] = {values.data(), DType::kFloat32, 1, std::ssize(values)};
  }
  ES_RETURN_IF_ERROR(
      table.Read({&id, 1}, std::apply([](auto... view) { return Rows{view...}; }, views)));
  absl::PrintF("\nid %d\n", id);
  for (const auto& [field, values] : fields)
    absl::PrintF("  %s: %s\n", NameOf(field), absl::StrJoin(values, " "));
  return absl::OkStatus();
}

}  // namespace

absl::Status Alter(const Fleet& fleet, const std::string& table, const Settings& settings) {
  ES_ASSIGN_OR_RETURN(const Table own, fleet.OpenTable(table));
  const TableDefinition& before = own.definition();
  Alteration change;
  if (settings.contains("optimizer")) {
    ES_ASSIGN_OR_RETURN(change.optimizer, OptimizerNamed(settings.at("optimizer")));
    if (change.optimizer->kind == before.optimizer.kind) change.optimizer = before.optimizer;
  }
  for (const auto& [name, text] : settings) {
    if (name != "optimizer") ES_RETURN_IF_ERROR(Set(name, text, before.optimizer, change));
  }
  ES_RETURN_IF_ERROR(own.Alter(change));
  absl::PrintF("altered %s\n", table);
  for (const auto& [field, old, now] : DifferencesOf(before, own.definition()))
    absl::PrintF("  %s: %s -> %s\n", field, old, now);
  return absl::OkStatus();
}

absl::Status Inspect(const Fleet& fleet, const std::string& table, const std::string& ids) {
  std::vector<int64_t> wanted;
  for (const absl::string_view text : absl::StrSplit(ids, ',', absl::SkipWhitespace())) {
    uint64_t bits = 0;
    if (absl::SimpleAtoi(text, &wanted.emplace_back())) continue;
    if (!absl::SimpleAtoi(text, &bits))
      return Unwanted("--ids", ids, "whole numbers with commas between");
    wanted.back() = static_cast<int64_t>(bits);
  }
  ES_ASSIGN_OR_RETURN(const Table own, fleet.OpenTable(table));
  ES_ASSIGN_OR_RETURN(const TableSummary summary, own.Inspect());
  absl::PrintF("%s: %d of %d rows in use, at step %d; from %d of them:\n", table, summary.rows,
               own.definition().most_rows(), summary.step, summary.sampled);
  std::vector<Line> lines = {{"", "MIN", "10%", "MEDIAN", "90%", "99%", "MAX"},
                             LineOf("norm", summary.norms)};
  if (summary.accumulators) lines.push_back(LineOf("accumulator", *summary.accumulators));
  PrintColumns(lines);
  for (const int64_t id : wanted) ES_RETURN_IF_ERROR(PrintRow(own, id));
  return absl::OkStatus();
}

}  // namespace embedshard::cli
