#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include "absl/synchronization/mutex.h"
#include "client/python/bind/bindings.h"
#include "client/python/errors.h"
#include "client/python/gpus.h"
#include "client/python/screen.h"

// NOLINTNEXTLINE: the macro's own code.
NB_MODULE(_core, module) {
  namespace es = embedshard::python;
  // Debian's Abseil has it on even in release builds, where it slows every lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Objects that a daemon thread or another library holds at exit are no leak of ours.
  nanobind::set_leak_warnings(false);
  module.attr("__version__") = EMBEDSHARD_VERSION;
  es::RegisterErrors();
  es::BindFleet(module);
  es::BindWriter(module);
  es::BindInProcess(module);
  module.def("screen", es::Screen);
  module.def("empty_on_gpu", es::EmptyOnGpu);
}
