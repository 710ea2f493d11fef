#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "client/carriers/warning.h"
#include "client/python/errors.h"
#include "client/python/gil.h"

namespace embedshard::python {

// Gives each as an EmbedshardWarning.
inline void Give(const client::WarningCollector& warnings) {
  namespace nb = nanobind;
  for (const std::string& text : warnings.messages()) {  // It may quote any bytes.
    nb::module_::import_("embedshard._warnings")
        .attr("warn")(nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace")));
  }
}

// Runs `work` without the GIL, gives its warnings and returns its value.
template <typename Work>
auto ValueWithWarnings(Work work) {
  client::WarningCollector warnings;  // NOLINT(misc-const-correctness): the call adds to it.
  auto value = ValueOf(ResultWithoutGil(work));
  Give(warnings);
  return value;
}

}  // namespace embedshard::python
