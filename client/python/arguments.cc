#include "client/python/arguments.h"

#include <nanobind/stl/string.h>

#include <cmath>

namespace embedshard::python {

namespace nb = nanobind;

Failure Unwanted(nb::handle value, absl::string_view name, absl::string_view wanted) {
  constexpr size_t kLongest = 80;
  std::string text = nb::repr(value).c_str();
  if (text.size() > kLongest) text = text.substr(0, kLongest) + "...";
  return BadInput(absl::StrCat(name, " is ", text, ", want ", wanted));
}

std::string ToString(nb::handle value, absl::string_view name) {
  std::string result;
  if (!nb::try_cast(value, result)) throw Unwanted(value, name, "a string");
  return result;
}

float ToFloat(nb::handle value, absl::string_view name) {
  float result = 0;
  if (!nb::try_cast(value, result)) throw Unwanted(value, name, "a number");
  return result;
}

std::chrono::milliseconds ToDuration(nb::handle seconds, absl::string_view name) {
  constexpr double kYear = 365 * 24 * 3600;
  double value = 0;
  if (!nb::try_cast(seconds, value) || std::isnan(value) || value <= 0 || value > kYear) {
    throw Unwanted(seconds, name, "a positive number of seconds, up to a year");
  }
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(value));
}

DType ToDType(nb::handle value, absl::string_view name) {
  return ToChoice<DType>(
      value, name,
      {{"float32", DType::kFloat32}, {"float16", DType::kFloat16}, {"bfloat16", DType::kBFloat16}});
}

Pooling ToPooling(nb::handle value) {
  return ToChoice<Pooling>(
      value, "pooling", {{"sum", Pooling::kSum}, {"mean", Pooling::kMean}, {"max", Pooling::kMax}});
}

std::map<std::string, float> ToFloatsByTable(nb::handle mapping, absl::string_view name) {
  std::map<std::string, float> result;
  if (mapping.is_none()) return result;
  if (!nb::hasattr(mapping, "items")) throw Unwanted(mapping, name, "a dict by table name");
  for (const nb::handle key : mapping) {
    const nb::object value = mapping[key];
    result[ToString(key, "a table's name")] = ToFloat(value, name);
  }
  return result;
}

std::vector<nb::object> ToItems(nb::handle iterable, absl::string_view name) {
  const bool plain = PyList_CheckExact(iterable.ptr()) || PyTuple_CheckExact(iterable.ptr());
  if (!plain && (!nb::hasattr(iterable, "__iter__") || nb::hasattr(iterable, "__dlpack__"))) {
    throw Unwanted(iterable, name, "a list");
  }
  std::vector<nb::object> items;
  for (const nb::handle item : iterable) items.push_back(nb::borrow(item));
  return items;
}

Table ToTable(nb::handle table, absl::string_view name) {
  const nb::object handle = nb::getattr(table, "_handle", nb::none());
  if (!nb::isinstance<Table>(handle)) throw Unwanted(table, name, "an embedshard.Table");
  return nb::cast<Table>(handle);
}

}  // namespace embedshard::python
