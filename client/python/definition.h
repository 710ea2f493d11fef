// Between TableDefinition and the Python class of that name.
#pragma once

#include <nanobind/nanobind.h>

#include "table/definition.h"

namespace embedshard::python {

TableDefinition ToDefinition(nanobind::handle definition);
// From the arguments of Table.alter that were given.
Alteration ToAlteration(const nanobind::dict& given);
nanobind::object FromDefinition(const TableDefinition& definition);

}  // namespace embedshard::python
