#include "client/update/table_values.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "table/checks.h"

namespace embedshard::client {

TableValues ValuesByName(const TableList& tables, const std::map<std::string, float>& lr,
                         const std::map<std::string, float>& scale) {
  const auto get = [](const auto& values, const std::string& name, float otherwise) {
    const auto found = values.find(name);
    return found == values.end() ? otherwise : found->second;
  };
  TableValues values;
  for (const TableState* table : tables.tables()) {
    values.lr.push_back(get(lr, table->definition().name, table->definition().optimizer.lr));
    values.scale.push_back(get(scale, table->definition().name, 1));
  }
  return values;
}

OwnTables::OwnTables(std::span<const Table> tables) {
  for (const Table& table : tables) {
    by_name_[table.name()] = {table.state().instance, names_.size()};
    names_.push_back(table.name());
  }
}

absl::StatusOr<size_t> OwnTables::PlaceOf(const std::string& name, uint64_t instance) const {
  const auto own = by_name_.find(name);
  if (own != by_name_.end() && (instance == 0 || instance == own->second.instance)) {
    return own->second.place;
  }
  return InTable(name, absl::InvalidArgumentError("the writer was not opened on it"));
}

absl::Status OwnTables::Check(const std::map<std::string, float>& lr,
                              const std::map<std::string, float>& scale) const {
  for (const auto& [name, value] : lr) {
    ES_RETURN_IF_ERROR(PlaceOf(name, 0).status());
    ES_RETURN_IF_ERROR(InTable(name, CheckLearningRate(value)));
  }
  for (const auto& [name, value] : scale) {
    ES_RETURN_IF_ERROR(PlaceOf(name, 0).status());
    ES_RETURN_IF_ERROR(InTable(name, CheckGradientScale(value)));
  }
  return absl::OkStatus();
}

absl::Status OwnTables::CheckByPlace(std::span<const float> values, const char* what,
                                     absl::Status (*check)(float)) const {
  if (!values.empty() && values.size() != names_.size()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "got %d values in %s, want one for each of %d tables", values.size(), what, names_.size()));
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (const absl::Status status = check(values[i]); !status.ok())
      return InTable(names_[i], status);
  }
  return absl::OkStatus();
}

absl::StatusOr<TableValues> OwnTables::Resolve(const std::shared_ptr<const TableList>& tables,
                                               const StepOptions& options) {
  const std::vector<float>& rates = options.lr_by_place;
  const std::vector<float>& scales = options.gradient_scale_by_place;
  ES_RETURN_IF_ERROR(Check(options.lr, options.gradient_scale));
  ES_RETURN_IF_ERROR(CheckByPlace(rates, "lr_by_place", CheckLearningRate));
  ES_RETURN_IF_ERROR(CheckByPlace(scales, "gradient_scale_by_place", CheckGradientScale));
  if (tables != last_) {
    std::vector<size_t> places;
    for (const TableState* table : tables->tables()) {
      ES_ASSIGN_OR_RETURN(places.emplace_back(),
                          PlaceOf(table->definition().name, table->instance));
    }
    last_ = tables;
    places_ = std::move(places);
  }
  TableValues values =
      rates.empty() || (scales.empty() && !options.gradient_scale.empty())
          ? ValuesByName(*tables, options.lr, options.gradient_scale)
          : TableValues{std::vector<float>(places_.size()), std::vector<float>(places_.size(), 1)};
  for (size_t i = 0; i < places_.size(); ++i) {
    if (!rates.empty()) values.lr[i] = rates[places_[i]];
    if (!scales.empty()) values.scale[i] = scales[places_[i]];
  }
  return values;
}

}  // namespace embedshard::client
