#include "examples/criteo_reader.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "examples/criteo_fields.h"
#include "examples/line_reader.h"

namespace embedshard::examples {
namespace {

using Fields = std::vector<std::string_view>;

// Columns are numbered in Criteo's order: the label, the counts, the categories.
constexpr size_t kFirstCategory = 1 + Click::kCounts;
constexpr size_t kColumns = kFirstCategory + Click::kCategories;

// What the first line says about all lines.
struct Layout {
  char delimiter = '\t';
  size_t width = kColumns;
  std::array<size_t, kColumns> field_of_column = {};
  std::vector<std::string> header;  // Empty if there is none.
};

std::string ColumnName(size_t column) {
  if (column == 0) return "label";
  return column < kFirstCategory ? absl::StrCat("I", column)
                                 : absl::StrCat("C", column - kFirstCategory + 1);
}

// A header has only names, or the numbers 0, 1, 2, ... that pandas gives to unnamed columns. A row
// with a bad label must not pass for one.
bool IsHeader(const Fields& fields) {
  bool named = true;
  bool numbered = true;
  for (size_t i = 0; i < fields.size(); ++i) {
    const std::optional<int32_t> number = ParseCount(fields[i]);
    if (i < kFirstCategory && number.has_value()) named = false;
    if (number != static_cast<int32_t>(i)) numbered = false;
  }
  return named || numbered;
}

// Finds every column by its name, or changes nothing and returns false.
bool FindColumns(Layout& layout) {
  std::array<size_t, kColumns> found = {};
  for (size_t column = 0; column < kColumns; ++column) {
    const auto name = std::ranges::find_if(layout.header, [&](const std::string& field) {
      return absl::EqualsIgnoreCase(field, ColumnName(column));
    });
    if (name == layout.header.end()) return false;
    found[column] = static_cast<size_t>(name - layout.header.begin());
  }
  layout.field_of_column = found;
  return true;
}

absl::StatusOr<Layout> DetectLayout(std::string_view line) {
  Layout layout;
  layout.delimiter =
      std::ranges::max({'\t', ',', ';'}, {}, [&](char c) { return std::ranges::count(line, c); });
  std::iota(layout.field_of_column.begin(), layout.field_of_column.end(), 0);
  Fields fields;
  ES_RETURN_IF_ERROR(SplitFields(line, layout.delimiter, fields));
  layout.width = fields.size();
  if (IsHeader(fields)) layout.header.assign(fields.begin(), fields.end());

  while (fields.size() > kColumns && fields.back().empty()) fields.pop_back();
  if (!FindColumns(layout) && fields.size() != kColumns) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "has %d fields; want 40 (a label, 13 integers and 26 categories) with tabs or commas "
        "between, or a header that names label, I1 to I13 and C1 to C26",
        fields.size()));
  }
  return layout;
}

absl::Status BadValue(size_t column, std::string_view value, const char* wanted) {
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is '%s'; want %s", ColumnName(column),
                      absl::Utf8SafeCHexEscape(std::string(value.substr(0, 40))), wanted));
}

absl::StatusOr<Click> ParseClick(const Fields& fields, const Layout& layout) {
  if (fields.size() != layout.width) {
    return absl::InvalidArgumentError(
        absl::StrFormat("has %d fields; want %d", fields.size(), layout.width));
  }
  const auto field = [&](size_t column) { return fields[layout.field_of_column[column]]; };
  const std::optional<int32_t> label = ParseCount(field(0));
  if (label != 0 && label != 1) return BadValue(0, field(0), "0 or 1");

  Click click = {.clicked = label == 1};
  for (size_t column = 1; column < kFirstCategory; ++column) {
    const std::optional<int32_t> count = ParseCount(field(column));
    if (!count) return BadValue(column, field(column), "a 32-bit integer, or nothing");
    click.counts[column - 1] = *count;
  }
  for (size_t column = kFirstCategory; column < kColumns; ++column) {
    click.categories[column - kFirstCategory] = ParseCategory(field(column));
  }
  return click;
}

// `line_number` follows the line being read.
absl::Status ReadLines(LineReader& reader, int64_t& line_number, std::vector<Click>& clicks) {
  std::optional<Layout> layout;
  Fields fields;
  for (std::string_view line;; ++line_number) {
    ES_ASSIGN_OR_RETURN(const bool more, reader.Next(line));
    if (!more) return absl::OkStatus();
    if (line.find_first_not_of(" \t,;\"") == std::string_view::npos) continue;
    if (!layout) {
      if (line.starts_with("sep=")) continue;  // Excel's note of the delimiter.
      ES_ASSIGN_OR_RETURN(layout, DetectLayout(line));
    }
    ES_RETURN_IF_ERROR(SplitFields(line, layout->delimiter, fields));
    if (std::ranges::equal(fields, layout->header)) continue;  // Joined files repeat it.
    ES_ASSIGN_OR_RETURN(const Click click, ParseClick(fields, *layout));
    clicks.push_back(click);
  }
}

absl::Status At(const std::string& place, const absl::Status& status) {
  return {status.code(), absl::StrCat(place, ": ", status.message())};
}

}  // namespace

absl::StatusOr<std::vector<Click>> ReadCriteo(const std::string& path) {
  const std::string name = path == "-" ? "standard input" : path;
  absl::StatusOr<LineReader> reader = LineReader::Open(path);
  if (!reader.ok()) return At(name, reader.status());

  std::vector<Click> clicks;
  int64_t line_number = 1;
  if (const absl::Status status = ReadLines(*reader, line_number, clicks); !status.ok()) {
    return At(absl::StrCat(name, ", line ", line_number), status);
  }
  if (clicks.empty()) return At(name, absl::InvalidArgumentError("has no rows"));
  return clicks;
}

}  // namespace embedshard::examples
