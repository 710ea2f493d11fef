// Lists of features and their matrices, from Python. A failure names the table and the feature.
#pragma once

#include <nanobind/nanobind.h>

#include <span>
#include <vector>

#include "client/python/arrays.h"
#include "embedshard/client/fleet.h"

namespace embedshard::python {

// Python's SavedFeature.
struct Saved {
  Table table;
  SavedFeature feature;
  int gpu = kHost;  // On which it was looked up.
};

// Features, and the output or the gradient of each, all on one device.
template <typename View>
struct Batch {
  std::vector<Feature> features;
  std::vector<View> matrices;
  Device device;
};

// Each gradient is on the device where its feature was looked up.
struct SavedGradients {
  std::vector<SavedFeature> features;
  std::vector<ConstMatrixView> gradients;
  Streams streams;
};

Saved ToSaved(nanobind::handle feature);
Array ImportWeights(nanobind::handle array, const Array& ids, Arrays& arrays);

// From a list of embedshard.Feature.
Batch<MatrixView> ToLookup(std::span<const nanobind::object> features, nanobind::handle outputs,
                           Arrays& arrays);
Batch<ConstMatrixView> ToUpdate(std::span<const nanobind::object> features,
                                nanobind::handle gradients, Arrays& arrays);

// A lookup's two halves. The first only notes the outputs' types.
Batch<DType> ToPrefetch(std::span<const nanobind::object> features, nanobind::handle outputs,
                        Arrays& arrays);
std::vector<MatrixView> ToOutputs(std::span<const Table> tables, nanobind::handle outputs, int gpu,
                                  Arrays& arrays);

SavedGradients ToSavedGradients(std::span<const nanobind::object> features,
                                nanobind::handle gradients, Arrays& arrays);

}  // namespace embedshard::python
