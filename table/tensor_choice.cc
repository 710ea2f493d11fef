#include "table/tensor_choice.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace embedshard {
namespace {

using safetensors::Entry;
using Entries = std::vector<const Entry*>;

constexpr size_t kMostListed = 20;

std::string Quoted(const std::string& name) {
  return absl::StrCat("'", absl::CHexEscape(name.substr(0, 200)), "'");
}

std::string Described(const Entry& entry) {
  return absl::StrFormat("%s (%s, [%s])", Quoted(entry.name),
                         absl::CHexEscape(entry.dtype.substr(0, 20)),
                         absl::StrJoin(entry.shape, ", "));
}

bool IsMatrix(const Entry& entry) {
  return entry.shape.size() == 2 && entry.shape[1] >= 1 &&
         (safetensors::FloatType(entry.dtype) || entry.dtype == "F64");
}

// A single row or column counts.
bool IsVector(const Entry& entry) {
  return entry.shape.size() == 1 ||
         (entry.shape.size() == 2 && (entry.shape[0] == 1 || entry.shape[1] == 1));
}

bool HasIntegerForEachRow(const Entry& entry, const Entry& matrix) {
  return safetensors::IsInteger(entry.dtype) && IsVector(entry) &&
         entry.bytes / safetensors::WidthOf(entry.dtype) == matrix.shape[0];
}

// As in "'a' 'b' (9 x 2), 'c' (4 x 2), and 3 more".
std::string LargestFirst(Entries matrices) {
  std::ranges::stable_sort(matrices, std::greater(), [](const Entry* matrix) {
    return std::pair(matrix->shape[0] * matrix->shape[1], matrix->shape[0]);
  });
  const size_t listed = std::min(matrices.size(), kMostListed);
  std::string text;
  for (size_t i = 0; i < listed; ++i) {
    absl::StrAppend(&text, Quoted(matrices[i]->name), " ");
    if (i + 1 < listed && matrices[i + 1]->shape == matrices[i]->shape) continue;
    absl::StrAppend(&text, "(", absl::StrJoin(matrices[i]->shape, " x "), ")",
                    i + 1 < listed ? ", " : "");
  }
  if (listed < matrices.size()) absl::StrAppend(&text, ", and ", matrices.size() - listed, " more");
  return text;
}

// Of "model.items-keys", the stem is "model.items-" and the last word "keys".
std::string StemOf(const Entry& entry) {
  return entry.name.substr(0, entry.name.find_last_of("._-/: ") + 1);
}

bool LastWordIs(const Entry& entry, std::initializer_list<const char*> words) {
  const std::string word = absl::AsciiStrToLower(entry.name.substr(StemOf(entry).size()));
  return std::ranges::any_of(
      words, [&](const std::string& each) { return word == each || word == each + "s"; });
}

// Distinct, and not simply the rows' own numbers.
bool CouldMoveRows(const Entry& entry, int64_t rows, std::string_view file) {
  std::vector<int64_t> values(rows);
  safetensors::ReadIntegers(entry, file, 0, values);
  int64_t in_place = 0;
  while (in_place < rows && values[in_place] == in_place) ++in_place;
  if (in_place == rows) return false;
  std::ranges::sort(values);
  return std::ranges::adjacent_find(values) == values.end();
}

absl::Status NotIds(const Entry& entry, const Entry& matrix) {
  return absl::InvalidArgumentError(
      absl::StrFormat("its ids are %s, want one integer for each of the %d rows of %s",
                      Described(entry), matrix.shape[0], Quoted(matrix.name)));
}

}  // namespace

absl::StatusOr<const Entry*> ChooseMatrix(std::span<const Entry> entries, const std::string& name) {
  Entries matrices;
  for (const Entry& entry : entries) {
    if (!IsMatrix(entry)) continue;
    if (name.empty() ? entry.name == "weight" || entry.name == "weights" : entry.name == name) {
      return &entry;
    }
    matrices.push_back(&entry);
  }
  if (name.empty() && matrices.size() == 1) return matrices[0];
  const auto named = std::ranges::find(entries, name, &Entry::name);
  if (!name.empty() && named != entries.end()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the tensor is ", Described(*named), ", want a matrix of floats"));
  }
  if (matrices.empty()) return absl::InvalidArgumentError("it has no matrix of floats");
  return absl::InvalidArgumentError(absl::StrCat(
      name.empty() ? "" : absl::StrCat("it has no tensor ", Quoted(name), "; "),
      "name the tensor to import, with --tensor or tensor=. Its matrices, largest first, are ",
      LargestFirst(matrices)));
}

absl::StatusOr<const Entry*> IdsNamed(std::span<const Entry> entries, const Entry& matrix,
                                      const std::string& name) {
  const auto ids = std::ranges::find(entries, name, &Entry::name);
  if (ids != entries.end()) {
    if (!HasIntegerForEachRow(*ids, matrix)) return NotIds(*ids, matrix);
    return &*ids;
  }
  std::vector<std::string> fitting;
  for (const Entry& entry : entries) {
    if (HasIntegerForEachRow(entry, matrix) && fitting.size() < kMostListed)
      fitting.push_back(Quoted(entry.name));
  }
  return absl::InvalidArgumentError(absl::StrCat("it has no ids named ", Quoted(name),
                                                 fitting.empty() ? "" : "; they could be ",
                                                 absl::StrJoin(fitting, " or ")));
}

absl::StatusOr<const Entry*> ChooseIds(std::span<const Entry> entries, const Entry& matrix,
                                       std::string_view file) {
  if (std::ranges::count(entries, "ids", &Entry::name) > 0) return IdsNamed(entries, matrix, "ids");
  const bool only_matrix = std::ranges::count_if(entries, IsMatrix) == 1;
  Entries certain, possible;
  for (const Entry& entry : entries) {
    if (&entry == &matrix || !IsVector(entry)) continue;
    const bool sibling = StemOf(entry) == StemOf(matrix);
    const bool named_as_ids = LastWordIs(entry, {"id", "key"});
    if (!HasIntegerForEachRow(entry, matrix)) {
      // Floats cannot hold large ids, and a wrong length may mean that some are missing.
      const bool fits = std::ranges::count(entry.shape, matrix.shape[0]) > 0;
      if (named_as_ids && (sibling || (only_matrix && fits))) return NotIds(entry, matrix);
    } else if ((sibling || only_matrix) &&
               (named_as_ids || LastWordIs(entry, {"index", "indexes", "indices", "idx"}))) {
      certain.push_back(&entry);
    } else if (!LastWordIs(entry, {"count", "freq", "frequency", "frequencies", "step", "version",
                                   "timestamp"})) {
      const auto owns = [&](const Entry& other) {
        return IsMatrix(other) && !StemOf(other).empty() && StemOf(other) == StemOf(entry);
      };
      if (sibling || std::ranges::none_of(entries, owns)) possible.push_back(&entry);
    }
  }
  if (certain.size() == 1) return certain[0];
  std::erase_if(possible,
                [&](const Entry* entry) { return !CouldMoveRows(*entry, matrix.shape[0], file); });
  const Entries& doubts = certain.empty() ? possible : certain;
  if (doubts.empty()) return nullptr;
  std::string names = Quoted(doubts[0]->name);
  if (doubts.size() > 1) absl::StrAppend(&names, " or ", Quoted(doubts[1]->name));
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s may hold the ids of the rows of %s; name them with --ids or ids=, or save the file again "
      "with only the matrix if its rows are in order",
      names, Quoted(matrix.name)));
}

}  // namespace embedshard
