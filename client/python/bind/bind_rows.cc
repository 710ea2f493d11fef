// The calls that carry arrays.
#include <optional>
#include <type_traits>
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

nb::list Lookup(const Fleet& fleet, nb::handle features, nb::handle outputs, bool save) {
  Arrays arrays;
  const Batch<MatrixView> batch = ToLookup(ToItems(features, "features"), outputs, arrays);
  std::vector<SavedFeature> saved;
  Check(arrays.Run([&] {
    return fleet.Lookup(batch.features, batch.matrices, save ? &saved : nullptr, batch.device);
  }));
  nb::list result;
  for (size_t i = 0; i < saved.size(); ++i)
    result.append(Saved{batch.features[i].table, saved[i], batch.device.gpu});
  return result;
}

Prefetch Begin(const Fleet& fleet, nb::handle features, nb::handle outputs, bool exact) {
  Arrays arrays;
  const Batch<DType> batch = ToPrefetch(ToItems(features, "features"), outputs, arrays);
  absl::StatusOr<Prefetched> begun;
  Check(arrays.Run([&] {
    begun = exact ? fleet.PrefetchExact(batch.features, batch.matrices, batch.device)
                  : fleet.Prefetch(batch.features, batch.matrices, batch.device);
    return begun.status();
  }));
  std::vector<Table> tables;
  tables.reserve(batch.features.size());
  for (const Feature& feature : batch.features) tables.push_back(feature.table);
  return {*std::move(begun), std::move(tables), batch.device.gpu};
}

nb::list Finish(const Prefetch& pending, nb::handle output_list) {
  Arrays arrays;
  const std::vector<MatrixView> outputs =
      ToOutputs(pending.tables, output_list, pending.gpu, arrays);
  const uintptr_t stream = arrays.DeviceOf(pending.gpu).stream;
  std::vector<SavedFeature> saved;
  Check(arrays.Run([&] {
    return pending.packed ? pending.lookup->FinishInStreamOrder(outputs, &saved, stream)
                          : pending.lookup->Finish(outputs, &saved, stream);
  }));
  nb::list result;
  for (size_t i = 0; i < saved.size(); ++i)
    result.append(Saved{pending.tables[i], saved[i], pending.gpu});
  return result;
}

void Update(const Fleet& fleet, nb::handle features, nb::handle gradients, nb::handle lr) {
  UpdateOptions options{.lr = ToFloatsByTable(lr, "lr")};
  const std::vector<nb::object> items = ToItems(features, "features");
  Arrays arrays;
  if (!items.empty() && nb::isinstance<Saved>(items[0])) {
    const SavedGradients part = ToSavedGradients(items, gradients, arrays);
    options.streams = part.streams;
    Check(arrays.Run([&] { return fleet.Update(part.features, part.gradients, options); }));
  } else {
    const Batch<ConstMatrixView> batch = ToUpdate(items, gradients, arrays);
    Check(arrays.Run(
        [&] { return fleet.Update(batch.features, batch.matrices, options, batch.device); }));
  }
}

void PerSampleWeightGradients(const Fleet& fleet, nb::handle feature, nb::handle gradient_array,
                              nb::handle output_array) {
  const Saved saved = ToSaved(feature);
  Arrays arrays;
  const Device device = arrays.DeviceOf(saved.gpu);
  const ConstMatrixView gradient =
      arrays.Input(arrays.ImportInput(gradient_array, "the gradient"), device.gpu);
  const Array output = arrays.ImportOutput(output_array, "the output");
  const MatrixView& layout = output.matrix;
  if (layout.dtype != DType::kFloat32 || layout.cols != 1 || layout.row_stride != 1) {
    throw BadInput("the weights' gradients need a contiguous float32 vector as their output");
  }
  const std::span result(static_cast<float*>(arrays.Output(output, device.gpu).data), layout.rows);
  Check(arrays.Run([&] {
    return fleet.PerSampleWeightGradients(saved.feature, gradient, result, device.stream);
  }));
}

// Calls move(ids, rows) with host views of the arrays that `fields` has.
template <typename View, typename Move>
void MoveRows(const Table& table, nb::handle id_array, const nb::dict& fields, Move move) {
  Arrays arrays;
  const auto field = [&](const char* name) -> std::optional<View> {
    const nb::object array = fields.get(name, nb::none());
    if (array.is_none()) return std::nullopt;
    if constexpr (std::is_same_v<View, MatrixView>) {
      return arrays.Output(arrays.ImportOutput(array, name), kHost);
    } else {
      return arrays.Input(arrays.ImportInput(array, name), kHost);
    }
  };
  IndexView ids;
  BasicRows<View> rows;
  try {
    ids = arrays.Indices(arrays.ImportIndices(id_array, "ids"), kHost);
    rows = {field("weights"), field("accumulator"), field("exp_avg"), field("exp_avg_sq"),
            field("linear")};
  } catch (const Failure& failure) {
    throw Failure(InTable(table.name(), failure.status));
  }
  Check(arrays.Run([&] { return move(ids, rows); }));
}

void Read(const Fleet& /*fleet*/, const Table& table, nb::handle id_array, const nb::dict& fields) {
  MoveRows<MatrixView>(table, id_array, fields,
                       [&](IndexView ids, const Rows& rows) { return table.Read(ids, rows); });
}

void Write(const Fleet& /*fleet*/, const Table& table, nb::handle id_array,
           const nb::dict& fields) {
  MoveRows<ConstMatrixView>(table, id_array, fields, [&](IndexView ids, const ConstRows& rows) {
    return table.Write(ids, rows);
  });
}

nb::bytearray Ids(const Fleet& /*fleet*/, const Table& table) {
  const std::vector<int64_t> ids = ValueOf(ResultWithoutGil([&] { return table.Ids(); }));
  return nb::bytearray(ids.data(), ids.size() * sizeof(int64_t));
}

}  // namespace

void BindRows(nb::module_& module, nb::class_<Fleet>& fleet) {
  const nb::class_<Saved> saved(
      module, "SavedFeature", nb::is_final(), nb::is_weak_referenceable(),
      "What a lookup keeps of one feature for its update. It never changes.");
  nb::class_<Prefetch>(module, "Prefetched", nb::is_final()).def("finish", Finish, Any());
  fleet.def("lookup", Lookup, Any(), Any(), nb::arg())
      .def("prefetch", Begin, Any(), Any(), nb::arg())
      .def("update", Update, Any(), Any(), Any())
      .def("per_sample_weight_gradients", PerSampleWeightGradients, Any(), Any(), Any())
      .def("read", Read, nb::arg(), Any(), nb::arg())
      .def("write", Write, nb::arg(), Any(), nb::arg())
      .def("ids", Ids);
}

}  // namespace embedshard::python
