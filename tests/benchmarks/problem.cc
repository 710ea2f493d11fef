#include "tests/benchmarks/problem.h"

#include <utility>

#include "base/status_macros.h"
#include "kernels/check.h"

namespace embedshard::benchmarks {

absl::StatusOr<std::unique_ptr<Problem>> Problem::Create(const Workload& workload,
                                                         kernels::Backend& backend) {
  std::unique_ptr<Problem> problem(new Problem(workload, backend));
  for (size_t t = 0; t < workload.tables.size(); ++t) {
    ES_RETURN_IF_ERROR(problem->AddTable(static_cast<int>(t)));
  }
  return problem;
}

absl::Status Problem::Apply(int step) {
  for (kernels::TableStep& table_step : table_steps_) ++table_step.number;
  return backend_.Apply(BatchOf(step), *plan_, steps_[step].gradients, table_steps_);
}

absl::Status Problem::AddTable(int index) {
  const TableShape& shape = workload_.tables[index];
  const Initializer random = Initializer::Uniform(-1, 1);
  kernels::TableView table{.optimizer = workload_.optimizer, .key = static_cast<uint64_t>(index)};
  ES_ASSIGN_OR_RETURN(table.weights, NewMatrix(shape.rows, shape.dim));
  const StateShape state_shape = StateShapeOf(table.optimizer.kind, shape.dim);
  for (int array = 0; array < state_shape.arrays; ++array) {
    ES_ASSIGN_OR_RETURN(void* state,
                        Allocate(shape.rows * state_shape.width * int64_t{sizeof(float)}));
    (array == 0 ? table.state : table.second_state) = static_cast<float*>(state);
  }
  ES_RETURN_IF_ERROR(backend_.Initialize(table, random));
  tables_.push_back(table);

  const std::vector<int64_t> zero = {0};
  ES_ASSIGN_OR_RETURN(void* counter, Allocate(sizeof(uint64_t)));
  ES_RETURN_IF_ERROR(backend_.Copy(zero.data(), counter, sizeof(uint64_t)));
  table_steps_.push_back(
      {.lr = kLearningRate, .number = 0, .rows_updated = static_cast<uint64_t*>(counter)});

  const std::vector<int64_t> offsets = BagOffsets(workload_, index);
  kernels::Feature feature{.table = index, .pooling = workload_.pooling};
  ES_ASSIGN_OR_RETURN(feature.offsets, Upload(offsets));
  ES_ASSIGN_OR_RETURN(feature.lengths, kernels::CheckOffsets(offsets, offsets.back()));
  for (int s = 0; s < kSteps; ++s) {
    Step& step = steps_[s];
    step.host_ids.push_back(DrawIds(workload_, index, s));
    ES_RETURN_IF_ERROR(kernels::CheckIds(step.host_ids.back(), shape.rows));
    ES_ASSIGN_OR_RETURN(feature.ids, Upload(step.host_ids.back()));
    step.features.push_back(feature);
    ES_ASSIGN_OR_RETURN(const MatrixView gradient, NewMatrix(feature.outputs(), shape.dim));
    ES_RETURN_IF_ERROR(
        backend_.Initialize({.weights = gradient, .key = kernels::Derive(table.key, s)}, random));
    step.gradients.push_back(gradient);
  }
  ES_ASSIGN_OR_RETURN(const MatrixView output, NewMatrix(feature.outputs(), shape.dim));
  outputs_.push_back(output);
  return backend_.Wait();
}

absl::StatusOr<void*> Problem::Allocate(int64_t bytes) {
  ES_ASSIGN_OR_RETURN(kernels::Buffer buffer, backend_.Allocate(bytes, kernels::Memory::kDevice));
  return buffers_.emplace_back(std::move(buffer)).data();
}

absl::StatusOr<MatrixView> Problem::NewMatrix(int64_t rows, int64_t cols) {
  ES_ASSIGN_OR_RETURN(void* data, Allocate(rows * cols * SizeOf(workload_.dtype)));
  return MatrixView{.data = data, .dtype = workload_.dtype, .rows = rows, .cols = cols};
}

absl::StatusOr<IndexView> Problem::Upload(const std::vector<int64_t>& values) {
  const IndexView view = values;
  ES_ASSIGN_OR_RETURN(void* data, Allocate(static_cast<int64_t>(view.bytes())));
  ES_RETURN_IF_ERROR(backend_.Copy(view.data(), data, view.bytes()));
  ES_RETURN_IF_ERROR(backend_.Wait());
  return view.At(data);
}

}  // namespace embedshard::benchmarks
