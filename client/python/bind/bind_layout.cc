// Where tables are, and resizes.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <vector>

#include "client/python/arguments.h"
#include "client/python/bind/bindings.h"
#include "client/python/errors.h"
#include "client/python/gil.h"

namespace embedshard::python {
namespace {

namespace nb = nanobind;

nb::list FromTables(const std::vector<TablePlacement>& tables) {
  nb::list all;
  for (const auto& [name, partitions, reason] : tables) {
    nb::list own;
    for (const auto& [shard, rows, bytes, traffic] : partitions) {
      own.append(nb::make_tuple(shard, rows, bytes, traffic));
    }
    all.append(nb::make_tuple(name, own, reason));
  }
  return all;
}

nb::list Layout(const Fleet& fleet) {
  return FromTables(ValueOf(ResultWithoutGil([&] { return fleet.Layout(); })));
}

nb::tuple Resize(const Fleet& fleet, nb::handle addresses, int shards, bool dry_run,
                 nb::handle progress) {
  const ResizeOptions options{ToString(addresses, "addresses"), shards, dry_run,
                              ToProgress(progress)};
  const Resized resized = ValueOf(ResultWithoutGil([&] { return fleet.Resize(options); }));
  return nb::make_tuple(resized.addresses, FromTables(resized.tables), resized.moved_bytes);
}

}  // namespace

void BindLayout(nb::class_<Fleet>& fleet) {
  fleet.def("layout", Layout).def("resize", Resize, Any(), nb::arg(), nb::arg(), Any());
}

}  // namespace embedshard::python
