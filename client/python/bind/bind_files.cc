// Checkpoints.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include <string>

#include "client/python/arguments.h"
#include "client/python/bind/bindings.h"
#include "client/python/gil.h"
#include "client/python/warnings.h"
#include "embedshard/client/fleet.h"

namespace embedshard::python {
namespace {

namespace nb = nanobind;

nb::tuple Save(const Fleet& fleet, nb::handle object, bool incremental, nb::handle keep,
               nb::handle progress) {
  const std::string name = ToString(object, "a checkpoint's name");
  const SaveOptions options{incremental, ToInteger<int>(keep, "keep"), ToProgress(progress)};
  return FromCheckpoint(ValueWithWarnings([&] { return fleet.Save(name, options); }));
}

Saving BeginSave(const Fleet& fleet, nb::handle object, bool incremental, nb::handle keep) {
  const std::string name = ToString(object, "a checkpoint's name");
  const SaveOptions options{incremental, ToInteger<int>(keep, "keep")};
  return ValueWithWarnings([&] { return fleet.BeginSave(name, options); });
}

nb::tuple Wait(const Saving& saving) {
  return FromCheckpoint(ValueOf(ResultWithoutGil([&] { return saving.Wait(); })));
}

void AwaitSaves(const Fleet& fleet) {
  Check(WithoutGil([&] { return fleet.AwaitSaves(); }));
}

void Heal(const Fleet& fleet, bool accept_half_step) {
  Check(WithoutGil([&] { return fleet.Heal(accept_half_step); }));
}

// None becomes empty.
std::string ToOptionalName(nb::handle object, const char* want) {
  std::string name = object.is_none() ? "" : ToString(object, "a checkpoint's name");
  if (name.empty() && !object.is_none()) throw Unwanted(object, "a checkpoint's name", want);
  return name;
}

void Verify(const Fleet& fleet, nb::handle object, nb::handle function) {
  const std::string name = ToOptionalName(object, "a name, or None for all");
  const Progress progress = ToProgress(function);
  Check(WithoutGil([&] { return fleet.Verify(name, progress); }));
}

nb::tuple Restore(const Fleet& fleet, nb::handle object, nb::handle names, nb::handle function) {
  const std::string name = ToOptionalName(object, "a name, or None for the latest");
  const Progress progress = ToProgress(function);
  if (names.is_none())
    return FromCheckpoint(ValueWithWarnings([&] { return fleet.Restore(name, progress); }));
  if (nb::isinstance<nb::str>(names)) throw Unwanted(names, "tables", "a list of names");
  std::vector<std::string> tables;
  for (const nb::object& table : ToItems(names, "tables"))
    tables.push_back(ToString(table, "a table's name"));
  return FromCheckpoint(
      ValueWithWarnings([&] { return fleet.RestoreTables(name, tables, progress); }));
}

nb::list Checkpoints(const Fleet& fleet) {
  nb::list result;
  for (const Checkpoint& saved : ValueOf(ResultWithoutGil([&] { return fleet.Checkpoints(); }))) {
    result.append(FromCheckpoint(saved));
  }
  return result;
}

void DeleteCheckpoint(const Fleet& fleet, nb::handle object) {
  const std::string name = ToString(object, "a checkpoint's name");
  Check(WithoutGil([&] { return fleet.DeleteCheckpoint(name); }));
}

void Refresh(const Fleet& fleet) {
  Check(WithoutGil([&] { return fleet.Refresh(); }));
}

void Reset(const Fleet& fleet) {
  Check(WithoutGil([&] { return fleet.Reset(); }));
}

}  // namespace

nb::tuple FromCheckpoint(const Checkpoint& checkpoint) {
  const std::string& damage = checkpoint.damage;  // It may quote any bytes.
  return nb::make_tuple(
      checkpoint.name, checkpoint.time, checkpoint.shard_count, checkpoint.bytes,
      checkpoint.written_bytes, checkpoint.increments, checkpoint.steps,
      nb::steal(PyUnicode_DecodeUTF8(damage.data(), std::ssize(damage), "replace")));
}

Progress ToProgress(nb::handle function) {
  if (function.is_none()) return nullptr;
  if (PyCallable_Check(function.ptr()) == 0) {
    throw Unwanted(function, "progress", "a function of the bytes done and their total");
  }
  return [function](int64_t done, int64_t total) { WithGil([&] { function(done, total); }); };
}

void BindFiles(nb::module_& module, nb::class_<Fleet>& fleet) {
  nb::class_<Saving>(module, "Saving", nb::is_final()).def("done", &Saving::done).def("wait", Wait);
  fleet.def("save", Save, Any(), nb::arg(), Any(), Any())
      .def("begin_save", BeginSave, Any(), nb::arg(), Any())
      .def("await_saves", AwaitSaves)
      .def("heal", Heal)
      .def("restore", Restore, Any(), Any(), Any())
      .def("verify", Verify, Any(), Any())
      .def("checkpoints", Checkpoints)
      .def("delete_checkpoint", DeleteCheckpoint, Any())
      .def("refresh", Refresh)
      .def("reset", Reset);
}

}  // namespace embedshard::python
