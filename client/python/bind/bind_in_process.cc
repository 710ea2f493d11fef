// A shard in this process.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <vector>

#include "client/in_process/start.h"
#include "client/python/bind/bindings.h"
#include "client/python/errors.h"
#include "client/python/gil.h"
#include "server/flags/flags.h"

namespace embedshard::python {
namespace {

InProcessShard Start(const std::vector<std::string>& flags) {
  const server::Settings settings = ValueOf(server::SettingsOf(flags));
  return ValueOf(ResultWithoutGil([&] { return StartInProcess(settings); }));
}

void Stop(const InProcessShard& shard) {
  Check(WithoutGil([&] { return shard.Stop(); }));
}

}  // namespace

void BindInProcess(nanobind::module_& module) {
  nanobind::class_<InProcessShard>(module, "InProcessShard", nanobind::is_final())
      .def("address", &InProcessShard::address)
      .def("metrics_address", &InProcessShard::metrics_address)
      .def("stop", Stop);
  module.def("start_in_process", Start);
}

}  // namespace embedshard::python
