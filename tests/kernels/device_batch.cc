#include "tests/kernels/device_batch.h"

#include <memory>

#include "kernels/check.h"

namespace embedshard::kernels {
namespace {

// Far from any position, so that a kernel which trusts it goes wrong.
constexpr int32_t kPoisonedPosition = 0x7EADBEEF;

std::vector<MatrixView> ViewsOf(const std::vector<DeviceMatrix>& matrices) {
  std::vector<MatrixView> views;
  views.reserve(matrices.size());
  for (const DeviceMatrix& matrix : matrices) views.push_back(matrix.view());
  return views;
}

DeviceBatch::Results ReadAll(const std::vector<DeviceMatrix>& matrices) {
  DeviceBatch::Results results;
  results.reserve(matrices.size());
  for (const DeviceMatrix& matrix : matrices) results.push_back(matrix.Read());
  return results;
}

}  // namespace

DeviceBatch::DeviceBatch(Backend& backend, const Scenario& scenario)
    : backend_(backend), scenario_(scenario) {
  for (const HostTable& table : scenario.tables) AddTable(table);
  for (const HostFeature& feature : scenario.features) AddFeature(feature);
}

void DeviceBatch::AddTable(const HostTable& table) {
  const StateShape shape = StateShapeOf(table.optimizer.kind, table.dim);
  TableValues values = table.values;
  if (shape.arrays > 0) {
    values.state.resize(table.rows * shape.width, table.optimizer.initial_accumulator);
  }
  if (shape.arrays > 1) values.second_state.resize(table.rows * shape.width);
  tables_.push_back(
      {{backend_, table.dtype, table.rows, table.dim, Layout::kContiguous, values.weights},
       {backend_, values.state},
       {backend_, values.second_state},
       {backend_, std::vector<uint64_t>(2)}});
  const TableArrays& arrays = tables_.back();
  table_views_.push_back({.weights = arrays.weights.view(),
                          .padding_row = table.padding_row,
                          .optimizer = table.optimizer,
                          .state = arrays.state.data(),
                          .second_state = arrays.second_state.data(),
                          .key = table.key,
                          .ids = {table.placement, table.partition}});
  steps_.push_back(table.step);
  steps_.back().rows_updated = arrays.counts.data();
  steps_.back().non_finite_rows = arrays.counts.data() + 1;
}

void DeviceBatch::AddFeature(const HostFeature& feature) {
  const HostTable& table = scenario_.tables[feature.table];
  Must(CheckIds(feature.ids, table.rows));
  BagLengths lengths;
  if (feature.pooling != Pooling::kNone) {
    lengths = Must(CheckOffsets(feature.offsets, std::ssize(feature.ids)));
  }
  const int64_t winners = feature.pooling == Pooling::kMax ? feature.outputs() * table.dim : 0;
  arrays_.push_back({{backend_, feature.ids, feature.wide_ids},
                     {backend_, feature.offsets, feature.wide_offsets},
                     {backend_, feature.id_weights},
                     {backend_, feature.mean_counts},
                     {backend_, feature.row_frequencies},
                     {backend_, std::vector<int32_t>(winners, kPoisonedPosition)},
                     {backend_, feature.gradient_dtype, feature.outputs(), table.dim,
                      feature.gradient_layout, feature.gradient}});
  const FeatureArrays& arrays = arrays_.back();
  features_.push_back({.table = feature.table,
                       .pooling = feature.pooling,
                       .ids = arrays.ids.view(),
                       .offsets = arrays.offsets.view(),
                       .lengths = feature.states_lengths ? lengths : BagLengths(),
                       .id_weights = arrays.id_weights.data(),
                       .mean_counts = arrays.mean_counts.data(),
                       .row_frequencies = arrays.row_frequencies.data(),
                       .argmax = arrays.argmax.data()});
  gradients_.push_back(arrays.gradient.view());
}

DeviceBatch::Results DeviceBatch::Lookup() {
  std::vector<DeviceMatrix> outputs;
  outputs.reserve(scenario_.features.size());
  for (const HostFeature& feature : scenario_.features) {
    outputs.emplace_back(backend_, feature.output_dtype, feature.outputs(),
                         scenario_.tables[feature.table].dim, feature.output_layout);
  }
  Must(backend_.Lookup(batch(), ViewsOf(outputs)));
  Must(backend_.Wait());
  return ReadAll(outputs);
}

DeviceBatch::Results DeviceBatch::SumGradients(const Plan& plan) {
  std::vector<DeviceMatrix> sums;
  sums.reserve(scenario_.tables.size());
  for (const HostTable& table : scenario_.tables) {
    sums.emplace_back(backend_, table.sum_dtype, table.rows, table.dim, table.sum_layout);
  }
  Must(backend_.SumGradients(batch(), plan, gradients_, ViewsOf(sums)));
  Must(backend_.Wait());
  return ReadAll(sums);
}

DeviceBatch::Results DeviceBatch::IdWeightGradients(const std::vector<bool>& wanted) {
  std::vector<DeviceMatrix> results;
  std::vector<float*> pointers;
  for (size_t f = 0; f < features_.size(); ++f) {
    results.emplace_back(backend_, DType::kFloat32, wanted[f] ? features_[f].ids.size() : 0, 1);
    pointers.push_back(static_cast<float*>(results.back().view().data));
  }
  Must(backend_.IdWeightGradients(batch(), gradients_, pointers));
  Must(backend_.Wait());
  return ReadAll(results);
}

void DeviceBatch::MakePlan(Plan& plan) {
  Must(backend_.MakePlan(batch(), plan));
  Must(backend_.Wait());
}

void DeviceBatch::Apply(const Plan& plan) {
  Must(backend_.Apply(batch(), plan, gradients_, steps_));
  Must(backend_.Wait());
}

void DeviceBatch::Update() {
  const std::unique_ptr<Plan> plan = backend_.NewPlan();
  Must(backend_.MakePlan(batch(), *plan));
  Apply(*plan);
}

TableValues DeviceBatch::ReadTable(int64_t table) const {
  const TableArrays& arrays = tables_[table];
  return {arrays.weights.Read(), arrays.state.Read(), arrays.second_state.Read()};
}

}  // namespace embedshard::kernels
