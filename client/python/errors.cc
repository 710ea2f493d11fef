#include "client/python/errors.h"

#include <nanobind/nanobind.h>

#include "embedshard/client/fleet.h"

namespace embedshard::python {
namespace {

namespace nb = nanobind;

void Raise(const Failure& failure) {
  // A message may quote a name that is not UTF-8.
  const absl::string_view text = failure.status.message();
  const nb::object message =
      nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
  const nb::object error =
      nb::module_::import_("embedshard._errors")
          .attr("make_error")(absl::StatusCodeToString(failure.status.code()).c_str(), message,
                              MayHaveBeenApplied(failure.status));
  PyErr_SetObject(error.type().ptr(), error.ptr());
}

}  // namespace

void RegisterErrors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Failure& failure) {
      try {
        Raise(failure);
      } catch (nb::python_error& interruption) {
        interruption.restore();
      }
    }
  });
}

}  // namespace embedshard::python
