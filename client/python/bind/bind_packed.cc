// The calls for packed batches.
#include <nanobind/stl/vector.h>

#include <utility>
#include <vector>

#include "client/python/arguments.h"
#include "client/python/bind/bindings.h"
#include "client/python/features.h"
#include "client/python/gil.h"
#include "client/python/prefetch.h"
#include "embedshard/client/fleet.h"
#include "table/checks.h"

namespace embedshard::python {
namespace {

namespace nb = nanobind;

struct NamedPacking {
  Packing packing;
  Table table;  // The first feature's.
  bool alone;   // It has one key, so an error can name that table.
};

struct Packed {
  PackedBatch batch;
  Table table;
  int gpu;
};

// Each feature is (table, key, pooling or None, scale_grad_by_freq, frozen).
NamedPacking MakePacking(const nb::list& given, int keys) {
  std::vector<PackedFeature> features;
  for (const nb::handle item : given) {
    features.push_back({.table = ToTable(item[0], "a feature's table"),
                        .key = nb::cast<int>(item[1]),
                        .pooling = item[2].is_none() ? Pooling::kNone : ToPooling(item[2]),
                        .scale_grad_by_freq = nb::cast<bool>(item[3]),
                        .frozen = nb::cast<bool>(item[4])});
  }
  Packing packing = ValueOf(Packing::Make(features, keys));
  return {std::move(packing), features[0].table, keys == 1};
}

Packed Pack(const Fleet& fleet, const NamedPacking& packing, nb::handle id_array,
            nb::handle offset_array, nb::handle weight_array, bool by_rows) {
  Arrays arrays;
  Array ids;
  Array offsets;
  Array weights;
  try {
    ids = arrays.ImportIndices(id_array, "ids");
    if (!offset_array.is_none()) offsets = arrays.ImportIndices(offset_array, "offsets");
    if (!weight_array.is_none()) weights = ImportWeights(weight_array, ids, arrays);
  } catch (const Failure& failure) {
    if (!packing.alone) throw;
    throw Failure(InFeature(packing.table.name(), 0, failure.status));
  }
  // With no ids, its place is still that of the batches that it may be looked up with.
  const int gpu = ids.empty() && offsets.empty() ? ids.gpu : arrays.OnlyGpu();
  const Device device = arrays.DeviceOf(gpu);
  Jagged jagged{arrays.Indices(ids, gpu), arrays.Indices(offsets, gpu),
                arrays.Floats(weights, gpu)};
  if (by_rows) jagged.by_rows = true;
  absl::StatusOr<PackedBatch> batch;
  Check(arrays.Run([&] {
    batch = fleet.Pack(packing.packing, jagged, device);
    return batch.status();
  }));
  return {*std::move(batch), packing.table, gpu};
}

nb::list Lookup(const Fleet& fleet, const std::vector<const Packed*>& packed,
                nb::handle output_list, bool save) {
  if (packed.empty()) return {};
  std::vector<PackedBatch> batches;
  std::vector<Table> tables;
  for (const Packed* one : packed) {
    batches.push_back(one->batch);
    tables.push_back(one->table);
  }
  Arrays arrays;
  const int gpu = packed[0]->gpu;
  const std::vector<MatrixView> outputs = ToOutputs(tables, output_list, gpu, arrays);
  const uintptr_t stream = arrays.DeviceOf(gpu).stream;
  std::vector<SavedFeature> saved;
  Check(arrays.Run(
      [&] { return fleet.LookupPacked(batches, outputs, save ? &saved : nullptr, stream); }));
  nb::list result;
  for (size_t i = 0; i < saved.size(); ++i) result.append(Saved{tables[i], saved[i], gpu});
  return result;
}

Prefetch Begin(const Fleet& fleet, const Packed& packed, nb::handle type, bool exact) {
  const DType dtype = ToDType(type, "the output's type");
  Prefetched begun =
      ValueOf(ResultWithoutGil([&] { return fleet.PrefetchPacked(packed.batch, dtype, exact); }));
  Prefetch prefetch(std::move(begun), {packed.table}, packed.gpu);
  prefetch.packed = true;
  return prefetch;
}

}  // namespace

void BindPacked(nb::module_& module, nb::class_<Fleet>& fleet) {
  nb::class_<NamedPacking>(module, "Packing", nb::is_final())
      .def("__deepcopy__", [](nb::handle self, nb::handle /*memo*/) { return nb::borrow(self); });
  nb::class_<Packed>(module, "PackedBatch", nb::is_final())
      .def("gpu", [](const Packed& packed) { return packed.gpu; })
      .def("rows", [](const Packed& packed) { return packed.batch.rows(); })
      .def("id_counts", [](const Packed& packed) { return packed.batch.id_counts(); });
  module.def("make_packing", MakePacking);
  fleet.def("pack", Pack, nb::arg(), Any(), Any(), Any(), nb::arg())
      .def("lookup_packed", Lookup)
      .def("prefetch_packed", Begin);
}

}  // namespace embedshard::python
