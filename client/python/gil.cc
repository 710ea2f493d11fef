#include "client/python/gil.h"

#include <unistd.h>

#include <utility>

#include "absl/cleanup/cleanup.h"

namespace embedshard::python {
namespace {

thread_local PyThreadState* released = nullptr;  // Set while this thread is without the GIL.

void Release() { released = PyEval_SaveThread(); }

// Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack, which
// would abort the process at the first destructor. Such a thread sleeps here instead.
[[gnu::noinline]] void Acquire() {
  absl::Cleanup sleep = [] {
    for (;;) pause();
  };
  PyEval_RestoreThread(std::exchange(released, nullptr));
  std::move(sleep).Cancel();
}

}  // namespace

absl::Status WithoutGil(absl::FunctionRef<absl::Status()> work) {
  absl::Status status;
  {
    Release();
    const absl::Cleanup acquire = [] { Acquire(); };
    status = work();
  }
  if (PyErr_Occurred() != nullptr) throw nanobind::python_error();
  return status;
}

void WithGil(absl::FunctionRef<void()> call) {
  Acquire();
  const absl::Cleanup release = [] { Release(); };
  try {
    if (PyErr_Occurred() == nullptr) call();
  } catch (nanobind::python_error& error) {
    error.restore();
  }
}

void DropWithoutGil(std::shared_ptr<void> object) {
  Release();
  object.reset();
  Acquire();
}

bool Interrupted() {
  if (released == nullptr) return false;
  Acquire();
  const bool raised = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  Release();
  return raised;
}

}  // namespace embedshard::python
