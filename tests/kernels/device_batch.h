#pragma once

#include <cstdint>
#include <vector>

#include "kernels/backend.h"
#include "tests/kernels/device_arrays.h"
#include "tests/kernels/scenario.h"

namespace embedshard::kernels {

// A scenario in a back end's memory. Each call poisons its outputs, runs, and reads them back: one
// vector for each feature or table. Where a feature has kMax, Lookup must come first.
class DeviceBatch {
 public:
  using Results = std::vector<std::vector<float>>;

  // `scenario` must outlive this.
  DeviceBatch(Backend& backend, const Scenario& scenario);

  Batch batch() const { return {table_views_, features_}; }
  Feature& feature(int64_t index) { return features_[index]; }
  TableStep& step(int64_t table) { return steps_[table]; }

  Results Lookup();
  Results SumGradients(const Plan& plan);
  Results IdWeightGradients(const std::vector<bool>& wanted);
  void Apply(const Plan& plan);
  void MakePlan(Plan& plan);
  void Update();  // Plans and applies.

  TableValues ReadTable(int64_t table) const;
  std::vector<int32_t> ReadArgmax(int64_t feature) const { return arrays_[feature].argmax.Read(); }
  uint64_t RowsUpdated(int64_t table) const { return tables_[table].counts.Read()[0]; }
  uint64_t NonFiniteRows(int64_t table) const { return tables_[table].counts.Read()[1]; }

 private:
  struct TableArrays {
    DeviceMatrix weights;
    DeviceArray<float> state;
    DeviceArray<float> second_state;
    DeviceArray<uint64_t> counts;
  };

  struct FeatureArrays {
    DeviceIndices ids;
    DeviceIndices offsets;
    DeviceArray<float> id_weights;
    DeviceArray<int32_t> mean_counts;
    DeviceArray<int32_t> row_frequencies;
    DeviceArray<int32_t> argmax;
    DeviceMatrix gradient;
  };

  void AddTable(const HostTable& table);
  void AddFeature(const HostFeature& feature);

  Backend& backend_;
  const Scenario& scenario_;
  std::vector<TableArrays> tables_;
  std::vector<FeatureArrays> arrays_;
  std::vector<TableView> table_views_;
  std::vector<Feature> features_;
  std::vector<ConstMatrixView> gradients_;
  std::vector<TableStep> steps_;
};

}  // namespace embedshard::kernels
