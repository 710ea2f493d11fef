// Lets other Python threads run during a call, and Ctrl-C end it.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace embedshard::python {

// Runs `work` without the GIL. If a signal handler has raised meanwhile, throws that exception.
absl::Status WithoutGil(absl::FunctionRef<absl::Status()> work);

// The same for work that returns an absl::StatusOr.
template <typename Work>
auto ResultWithoutGil(Work work) {
  decltype(work()) result;
  WithoutGil([&] {
    result = work();
    return absl::OkStatus();
  }).IgnoreError();
  return result;
}

// From within such work, runs `call` with the GIL. If it raises, that interrupts the work.
void WithGil(absl::FunctionRef<void()> call);

// Drops a reference to something whose destructor may wait for the shards.
void DropWithoutGil(std::shared_ptr<void> object);

// For FleetOptions::interrupted. Runs Python's signal handlers; true if one has raised.
bool Interrupted();

}  // namespace embedshard::python
