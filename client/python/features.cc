#include "client/python/features.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "client/python/arguments.h"
#include "table/checks.h"

namespace embedshard::python {
namespace {

namespace nb = nanobind;

// The places of embedshard.Feature's fields.
enum Field : uint8_t { kTable, kIds, kOffsets, kPooling, kWeights, kByFrequency, kByRows, kFields };

template <typename Convert>
auto InFeatureOf(const Table& table, size_t index, Convert convert) {
  try {
    return convert();
  } catch (const Failure& failure) {
    throw Failure(InFeature(table.name(), index, failure.status));
  }
}

nb::handle Get(nb::handle feature, Field field) { return PyTuple_GET_ITEM(feature.ptr(), field); }

// A feature whose arrays are yet to be viewed.
struct Imported {
  Input input;
  Array ids;
  Array offsets;
  Array weights;
};

Imported ImportFeature(nb::handle feature, Arrays& arrays) {
  Imported result{.ids = arrays.ImportIndices(Get(feature, kIds), "ids")};
  Input& input = result.input;
  input.scale_grad_by_freq = static_cast<bool>(nb::bool_(Get(feature, kByFrequency)));
  if (!Get(feature, kByRows).is_none()) {
    input.by_rows = static_cast<bool>(nb::bool_(Get(feature, kByRows)));
  }
  if (!Get(feature, kOffsets).is_none()) {
    result.offsets = arrays.ImportIndices(Get(feature, kOffsets), "offsets");
    input.pooling = ToPooling(Get(feature, kPooling));
  }
  if (!Get(feature, kWeights).is_none()) {
    result.weights = ImportWeights(Get(feature, kWeights), result.ids, arrays);
  }
  return result;
}

// The one matrix that each feature has.
struct Matrices {
  const char* plural;
  const char* each;
  Array (Arrays::*import)(nb::handle, const char*);
};
constexpr Matrices kOutputs{"outputs", "the output", &Arrays::ImportOutput};
constexpr Matrices kGradients{"gradients", "the gradient", &Arrays::ImportInput};

std::vector<Array> ImportMatrices(std::span<const Table> tables, nb::handle list,
                                  const Matrices& kind, Arrays& arrays) {
  const std::vector<nb::object> items = ToItems(list, kind.plural);
  if (items.size() != tables.size()) {
    throw BadInput(absl::StrFormat("got %d %s, want one for each of %d features", items.size(),
                                   kind.plural, tables.size()));
  }
  std::vector<Array> matrices;
  matrices.reserve(items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    matrices.push_back(
        InFeatureOf(tables[i], i, [&] { return (arrays.*kind.import)(items[i], kind.each); }));
  }
  return matrices;
}

// Calls view(matrix, gpu) once the device is chosen.
template <typename View, typename MakeView>
Batch<View> ToBatch(std::span<const nb::object> features, nb::handle list, const Matrices& kind,
                    Arrays& arrays, MakeView view) {
  std::vector<Table> tables;
  std::vector<Imported> imports;
  tables.reserve(features.size());
  imports.reserve(features.size());
  for (const nb::object& feature : features) {
    if (!nb::isinstance<nb::tuple>(feature) || nb::len(feature) != kFields) {
      throw Unwanted(feature, "a feature", "an embedshard.Feature");
    }
    const Table& table = tables.emplace_back(ToTable(Get(feature, kTable), "a feature's table"));
    imports.push_back(
        InFeatureOf(table, imports.size(), [&] { return ImportFeature(feature, arrays); }));
  }
  const std::vector<Array> matrices = ImportMatrices(tables, list, kind, arrays);

  const int gpu = arrays.BestGpu();
  Batch<View> batch{.device = arrays.DeviceOf(gpu)};
  batch.features.reserve(features.size());
  for (size_t i = 0; i < features.size(); ++i) {
    auto& [input, ids, offsets, weights] = imports[i];
    input.ids = arrays.Indices(ids, gpu);
    input.offsets = arrays.Indices(offsets, gpu);
    input.per_sample_weights = arrays.Floats(weights, gpu);
    batch.features.push_back({std::move(tables[i]), input});
    batch.matrices.push_back(view(matrices[i], gpu));
  }
  return batch;
}

}  // namespace

Saved ToSaved(nb::handle feature) {
  if (!nb::isinstance<Saved>(feature)) {
    throw Unwanted(feature, "a feature", "a SavedFeature from Fleet.lookup");
  }
  return nb::cast<Saved>(feature);
}

Array ImportWeights(nb::handle array, const Array& ids, Arrays& arrays) {
  const Array weights = arrays.ImportFloats(array, "per_sample_weights");
  if (weights.empty() && !ids.empty()) {  // The client would see none.
    throw BadInput(
        absl::StrFormat("got 0 per_sample_weights, want one for each of %d ids", ids.matrix.rows));
  }
  return weights;
}

Batch<MatrixView> ToLookup(std::span<const nb::object> features, nb::handle outputs,
                           Arrays& arrays) {
  return ToBatch<MatrixView>(
      features, outputs, kOutputs, arrays,
      [&](const Array& output, int gpu) { return arrays.Output(output, gpu); });
}

Batch<ConstMatrixView> ToUpdate(std::span<const nb::object> features, nb::handle gradients,
                                Arrays& arrays) {
  return ToBatch<ConstMatrixView>(
      features, gradients, kGradients, arrays,
      [&](const Array& gradient, int gpu) { return arrays.Input(gradient, gpu); });
}

Batch<DType> ToPrefetch(std::span<const nb::object> features, nb::handle outputs, Arrays& arrays) {
  return ToBatch<DType>(features, outputs, kOutputs, arrays,
                        [](const Array& output, int /*gpu*/) { return output.matrix.dtype; });
}

std::vector<MatrixView> ToOutputs(std::span<const Table> tables, nb::handle outputs, int gpu,
                                  Arrays& arrays) {
  std::vector<MatrixView> views;
  for (const Array& output : ImportMatrices(tables, outputs, kOutputs, arrays)) {
    views.push_back(arrays.Output(output, gpu));
  }
  return views;
}

SavedGradients ToSavedGradients(std::span<const nb::object> features, nb::handle gradients,
                                Arrays& arrays) {
  std::vector<Table> tables;
  std::vector<int> gpus;
  SavedGradients result;
  for (const nb::object& feature : features) {
    Saved saved = ToSaved(feature);
    tables.push_back(std::move(saved.table));
    gpus.push_back(saved.gpu);
    result.features.push_back(std::move(saved.feature));
  }
  const std::vector<Array> matrices = ImportMatrices(tables, gradients, kGradients, arrays);
  for (size_t i = 0; i < matrices.size(); ++i) {
    const int gpu = gpus[i];
    result.gradients.push_back(arrays.Input(matrices[i], gpu));
    result.streams[gpu] = arrays.DeviceOf(gpu).stream;
  }
  return result;
}

}  // namespace embedshard::python
