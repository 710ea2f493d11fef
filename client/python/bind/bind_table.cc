// One table's definition, its summary, and its files.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "client/python/arguments.h"
#include "client/python/arrays.h"
#include "client/python/bind/bindings.h"
#include "client/python/definition.h"
#include "client/python/errors.h"
#include "client/python/gil.h"
#include "client/python/warnings.h"
#include "embedshard/client/saved_checkpoint.h"
#include "table/checks.h"
#include "table/row_field.h"
#include "table/tensor_choice.h"

namespace embedshard::python {
namespace {

namespace nb = nanobind;

std::string ToNameOrEmpty(nb::handle object, const char* what) {
  return object.is_none() ? "" : ToString(object, what);
}

nb::dict Widths(const Table& table) {
  nb::dict widths;
  const TableDefinition& definition = table.definition();
  for (const RowField field : FieldsOf(definition))
    widths[NameOf(field)] = ShapeOf(field, definition)->width;
  return widths;
}

void Alter(const Fleet& /*fleet*/, const Table& table, const nb::dict& given) {
  Alteration change;
  try {
    change = ToAlteration(given);
  } catch (const Failure& failure) {
    throw Failure(InTable(table.name(), failure.status));
  }
  client::WarningCollector warnings;  // NOLINT(misc-const-correctness): the call adds to it.
  Check(WithoutGil([&] { return table.Alter(change); }));
  Give(warnings);
}

nb::tuple Inspect(const Fleet& /*fleet*/, const Table& table) {
  const TableSummary summary = ValueOf(ResultWithoutGil([&] { return table.Inspect(); }));
  const auto tuple_of = [](const Spread& own) -> nb::object {
    return nb::make_tuple(own.min, own.p10, own.median, own.p90, own.p99, own.max);
  };
  return nb::make_tuple(summary.step, summary.rows, summary.sampled, tuple_of(summary.norms),
                        summary.accumulators ? tuple_of(*summary.accumulators) : nb::none());
}

ExportOptions ToExportOptions(nb::handle dtype, const SavedCheckpoint* since, nb::handle progress) {
  using enum ExportType;
  ExportOptions options{
      .since = since, .progress = ToProgress(progress), .interrupted = Interrupted};
  if (dtype.is_none()) return options;
  options.dtype = ToChoice<ExportType>(
      dtype, "dtype",
      {{"float32", kFloat32}, {"float16", kFloat16}, {"bfloat16", kBFloat16}, {"int8", kInt8}});
  return options;
}

nb::tuple FromExported(const Exported& exported) {
  return nb::make_tuple(exported.step, exported.rows, exported.removed);
}

nb::tuple ExportLive(const Fleet& /*fleet*/, const Table& table, nb::handle object,
                     nb::handle dtype, const SavedCheckpoint* since, nb::handle progress) {
  const std::string path = ToString(object, "path");
  const ExportOptions options = ToExportOptions(dtype, since, progress);
  return FromExported(ValueOf(ResultWithoutGil([&] { return table.ExportWith(path, options); })));
}

nb::tuple ExportSaved(const SavedCheckpoint& saved, nb::handle name, nb::handle object,
                      nb::handle dtype, const SavedCheckpoint* since, nb::handle progress) {
  const std::string table = ToString(name, "a table's name");
  const std::string path = ToString(object, "path");
  const ExportOptions options = ToExportOptions(dtype, since, progress);
  return FromExported(
      ValueOf(ResultWithoutGil([&] { return saved.Export(table, path, options); })));
}

SavedCheckpoint OpenCheckpoint(nb::handle folder, nb::handle checkpoint, nb::handle scope) {
  const std::string directory = ToString(folder, "directory");
  const std::string name = ToString(checkpoint, "a checkpoint's name");
  const std::string space = ToString(scope, "namespace");
  return ValueOf(ResultWithoutGil([&] { return SavedCheckpoint::Open(directory, name, space); }));
}

nb::list TablesOf(const SavedCheckpoint& saved) {
  nb::list tables;
  for (const TableDefinition& definition : saved.tables())
    tables.append(FromDefinition(definition));
  return tables;
}

void Import(const Fleet& /*fleet*/, const Table& table, nb::handle object, nb::handle tensor,
            nb::handle ids, nb::handle progress) {
  const std::string path = ToString(object, "path");
  ImportOptions options{.tensor = ToNameOrEmpty(tensor, "tensor"),
                        .progress = ToProgress(progress)};
  Arrays arrays;
  if (ids.is_none() || nb::isinstance<nb::str>(ids)) {
    options.ids_tensor = ToNameOrEmpty(ids, "ids");
  } else {
    options.ids = arrays.Indices(arrays.ImportIndices(ids, "ids"), kHost);
  }
  Check(arrays.Run([&] { return table.ImportWith(path, options); }));
}

// A name, a type as safetensors calls it, a shape, and for a vector of integers its place and size
// in some bytes.
using Described = std::tuple<std::string, std::string, std::vector<int64_t>, int64_t, int64_t>;

// Applies the rules for a safetensors file to the tensors of any other. Returns the matrix's name,
// and that of its ids or None.
nb::tuple ChooseTensors(const std::vector<Described>& tensors, const nb::bytes& integers,
                        nb::handle tensor, nb::handle ids) {
  std::vector<safetensors::Entry> entries;
  entries.reserve(tensors.size());
  for (const Described& own : tensors)
    entries.push_back(std::apply([](auto... field) { return safetensors::Entry{field...}; }, own));
  const safetensors::Entry& matrix =
      *ValueOf(ChooseMatrix(entries, ToNameOrEmpty(tensor, "tensor")));
  const safetensors::Entry* chosen = nullptr;
  if (ids.is_none())
    chosen = ValueOf(ChooseIds(entries, matrix, {integers.c_str(), integers.size()}));
  if (nb::isinstance<nb::str>(ids))
    chosen = ValueOf(IdsNamed(entries, matrix, ToString(ids, "ids")));
  return nb::make_tuple(matrix.name,
                        chosen != nullptr ? std::optional(chosen->name) : std::nullopt);
}

}  // namespace

void BindTable(nb::module_& module, nb::class_<Fleet>& fleet) {
  nb::class_<SavedCheckpoint>(module, "SavedCheckpoint", nb::is_final())
      .def("info", [](const SavedCheckpoint& saved) { return FromCheckpoint(saved.info()); })
      .def("tables", TablesOf)
      .def("export", ExportSaved, Any(), Any(), Any(), Any(), Any());
  nb::class_<Table>(module, "Table", nb::is_final())
      .def("definition", [](const Table& table) { return FromDefinition(table.definition()); })
      .def("edition",
           [](const Table& table) { return reinterpret_cast<uintptr_t>(&table.definition()); })
      .def("widths", Widths);
  fleet.def("alter", Alter)
      .def("inspect", Inspect)
      .def("export_table", ExportLive, nb::arg(), Any(), Any(), Any(), Any())
      .def("import_table", Import, nb::arg(), Any(), Any(), Any(), Any());
  module.def("open_checkpoint", OpenCheckpoint, Any(), Any(), Any());
  module.def("choose_tensors", ChooseTensors, nb::arg(), nb::arg(), Any(), Any());
}

}  // namespace embedshard::python
