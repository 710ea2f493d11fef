#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include <map>
#include <string>
#include <vector>

#include "client/python/arguments.h"
#include "client/python/bind/bindings.h"
#include "client/python/features.h"
#include "client/python/gil.h"
#include "embedshard/client/writer.h"

namespace embedshard::python {
namespace {

namespace nb = nanobind;

Writer Open(const Fleet& fleet, const nb::dict& given) {
  const auto get = [&](const char* name) -> nb::object { return given[name]; };
  WriterOptions options{.id = ToInteger<uint64_t>(get("id"), "id"),
                        .rank = ToInteger<int>(get("rank"), "rank"),
                        .world_size = ToInteger<int>(get("world_size"), "world_size"),
                        .job = ToString(get("job"), "job"),
                        .synchronous = nb::cast<bool>(get("synchronous")),
                        .accept_half_step = nb::cast<bool>(get("accept_half_step"))};
  for (const nb::object& table : ToItems(get("tables"), "tables")) {
    options.tables.push_back(ToTable(table, "a writer's table"));
  }
  if (!get("max_staleness").is_none()) {
    options.max_staleness = ToInteger<int64_t>(get("max_staleness"), "max_staleness");
  }
  if (!get("timeout").is_none()) options.timeout = ToDuration(get("timeout"), "timeout");
  return ValueOf(ResultWithoutGil([&] { return Writer::Open(fleet, options); }));
}

nb::tuple FromResult(const absl::StatusOr<StepResult>& result) {
  Check(result.status());
  return nb::make_tuple(result->skipped, result->squared_norms);
}

// Input that fails before it reaches the writer must still end the step on the other ranks.
template <typename Call>
nb::tuple OrFailStep(const Writer& writer, Call call) {
  absl::StatusOr<StepResult> result;
  try {
    result = call();
  } catch (const Failure& failure) {
    const std::string reason(failure.status.message());
    Check(WithoutGil([&] { return writer.Fail(reason); }));
    throw;
  }
  return FromResult(result);
}

enum class Verb : uint8_t { kStep, kBeginStep, kStage };

// A tuple has a value for each of the writer's tables, in their order.
void SetValues(nb::handle given, const char* name, std::map<std::string, float>& by_name,
               std::vector<float>& by_place) {
  if (!nb::isinstance<nb::tuple>(given)) {
    by_name = ToFloatsByTable(given, name);
    return;
  }
  for (const nb::handle value : given) by_place.push_back(ToFloat(value, name));
}

template <Verb kVerb>
nb::tuple Send(const Writer& writer, nb::handle features, nb::handle gradients, nb::handle lr,
               nb::handle scale, nb::handle reduction, bool skip_non_finite, bool known_finite,
               bool in_stream_order) {
  return OrFailStep(writer, [&] {
    StepOptions options{
        .reduction = ToChoice<Reduction>(reduction, "reduction",
                                         {{"mean", Reduction::kMean},
                                          {"mean_of_active", Reduction::kMeanOfActive},
                                          {"sum", Reduction::kSum}}),
        .skip_non_finite = skip_non_finite,
        .known_finite = known_finite,
        .in_stream_order = in_stream_order};
    SetValues(lr, "lr", options.lr, options.lr_by_place);
    SetValues(scale, "gradient_scale", options.gradient_scale, options.gradient_scale_by_place);
    Arrays arrays;
    const SavedGradients part = ToSavedGradients(ToItems(features, "features"), gradients, arrays);
    options.streams = part.streams;
    absl::StatusOr<StepResult> result = StepResult();
    Check(arrays.Run([&] {
      if constexpr (kVerb == Verb::kBeginStep) {
        const absl::Status begun = writer.BeginStep(part.features, part.gradients, options);
        if (!begun.ok()) result = begun;
      } else {
        result = kVerb == Verb::kStage ? writer.Stage(part.features, part.gradients, options)
                                       : writer.Step(part.features, part.gradients, options);
      }
      return absl::OkStatus();
    }));
    return result;
  });
}

nb::tuple Commit(const Writer& writer, nb::handle lr, nb::handle scale) {
  return OrFailStep(writer, [&] {
    const CommitOptions options{.lr = ToFloatsByTable(lr, "lr"),
                                .gradient_scale = ToFloatsByTable(scale, "gradient_scale")};
    return ResultWithoutGil([&] { return writer.Commit(options); });
  });
}

void Wait(const Writer& writer) {
  Check(WithoutGil([&] { return writer.Wait(); }));
}

void Skip(const Writer& writer) {
  Check(WithoutGil([&] { return writer.Skip(); }));
}

void Fail(const Writer& writer, const std::string& reason) {
  Check(WithoutGil([&] { return writer.Fail(reason); }));
}

void Leave(const Writer& writer) {
  Check(WithoutGil([&] { return writer.Leave(); }));
}

void Close(const Writer& writer) {
  Check(WithoutGil([&] { return writer.Close(); }));
}

}  // namespace

void BindWriter(nb::module_& module) {
  nb::class_<Writer>(module, "Writer", nb::is_final())
      .def("step", Send<Verb::kStep>, Any(), Any(), Any(), Any(), Any(), nb::arg(), nb::arg(),
           nb::arg())
      .def("begin_step", Send<Verb::kBeginStep>, Any(), Any(), Any(), Any(), Any(), nb::arg(),
           nb::arg(), nb::arg())
      .def("stage", Send<Verb::kStage>, Any(), Any(), Any(), Any(), Any(), nb::arg(), nb::arg(),
           nb::arg())
      .def("wait", Wait)
      .def("commit", Commit, Any(), Any())
      .def("skip", Skip)
      .def("fail", Fail)
      .def("leave", Leave)
      .def("close", Close)
      .def("staged", &Writer::staged);
  module.def("new_writer_id", NewWriterId);
  module.def("open_writer", Open);
}

}  // namespace embedshard::python
