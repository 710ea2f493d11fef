// The parts of embedshard._core, whose signatures are in embedshard/_core.pyi.
#pragma once

#include <nanobind/nanobind.h>

#include "embedshard/client/fleet.h"

namespace embedshard::python {

void BindFleet(nanobind::module_& module);
void BindWriter(nanobind::module_& module);
void BindInProcess(nanobind::module_& module);

// BindFleet calls these.
void BindRows(nanobind::module_& module, nanobind::class_<Fleet>& fleet);
void BindPacked(nanobind::module_& module, nanobind::class_<Fleet>& fleet);
void BindFiles(nanobind::module_& module, nanobind::class_<Fleet>& fleet);
void BindTable(nanobind::module_& module, nanobind::class_<Fleet>& fleet);
void BindLayout(nanobind::class_<Fleet>& fleet);

nanobind::tuple FromCheckpoint(const Checkpoint& checkpoint);

// For a function, or None. It must outlive the result.
Progress ToProgress(nanobind::handle function);

// Lets None reach a function, which then refuses it by name as it does any other wrong value.
inline auto Any() { return nanobind::arg().none(); }

}  // namespace embedshard::python
