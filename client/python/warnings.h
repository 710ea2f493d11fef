#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "client/carriers/warning.h"
#include "client/python/errors.h"
#include "client/python/gil.h"

namespace embedshard::python {

// Runs `work` without the GIL and returns its value. What it warns of becomes an EmbedshardWarning.
template <typename Work>
auto ValueWithWarnings(Work work) {
  namespace nb = nanobind;
  client::WarningCollector warnings;  // NOLINT(misc-const-correctness): the call adds to it.
  auto value = ValueOf(ResultWithoutGil(work));
  for (const std::string& text : warnings.messages()) {  // It may quote any bytes.
    nb::module_::import_("embedshard._warnings")
        .attr("warn")(nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace")));
  }
  return value;
}

}  // namespace embedshard::python
