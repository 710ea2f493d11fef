#pragma once

#include <nanobind/nanobind.h>

namespace embedshard::python {

// Makes `alarm`, a float vector on the matrices' device, NaN if one of their elements is not
// finite. On a GPU it only enqueues that, on the caller's stream.
void Screen(nanobind::handle matrices, nanobind::handle alarm);

}  // namespace embedshard::python
