// Plain Python values as C++ ones. A value of the wrong type is a Failure that names the argument.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/python/errors.h"
#include "embedshard/client/table.h"

namespace embedshard::python {

// "NAME is VALUE, want WANTED".
Failure Unwanted(nanobind::handle value, absl::string_view name, absl::string_view wanted);

std::string ToString(nanobind::handle value, absl::string_view name);
float ToFloat(nanobind::handle value, absl::string_view name);
std::chrono::milliseconds ToDuration(nanobind::handle seconds, absl::string_view name);
DType ToDType(nanobind::handle value, absl::string_view name);
Pooling ToPooling(nanobind::handle value);
// From a mapping of table names to numbers, or from None.
std::map<std::string, float> ToFloatsByTable(nanobind::handle mapping, absl::string_view name);
// The items of a list, a tuple or any other iterable that is not an array.
std::vector<nanobind::object> ToItems(nanobind::handle iterable, absl::string_view name);
// From an embedshard.Table.
Table ToTable(nanobind::handle table, absl::string_view name);

template <std::integral T>
T ToInteger(nanobind::handle value, absl::string_view name) {
  T result = 0;
  if (PyIndex_Check(value.ptr()) != 0 && nanobind::try_cast(value, result)) return result;
  throw Unwanted(value, name,
                 absl::StrCat("an integer that fits ", std::signed_integral<T> ? "int" : "uint",
                              8 * sizeof(T)));
}

template <typename T>
T ToChoice(nanobind::handle value, absl::string_view name,
           std::initializer_list<std::pair<const char*, T>> choices) {
  if (nanobind::isinstance<nanobind::str>(value)) {
    for (const auto& [text, choice] : choices) {
      if (PyUnicode_CompareWithASCIIString(value.ptr(), text) == 0) return choice;
    }
  }
  std::string wanted = "one of";
  for (const auto& [text, choice] : choices) absl::StrAppend(&wanted, " '", text, "',");
  wanted.pop_back();
  throw Unwanted(value, name, wanted);
}

}  // namespace embedshard::python
