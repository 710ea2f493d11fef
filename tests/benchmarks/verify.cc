#include "tests/benchmarks/verify.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"

namespace embedshard::benchmarks {
namespace {

using kernels::Backend;
using kernels::Buffer;

// `rows` of a device matrix, or all of it if none are given, as floats.
absl::StatusOr<std::vector<float>> Download(Backend& backend, const ConstMatrixView& matrix,
                                            IndexView rows = {}) {
  const int64_t count = rows.empty() ? matrix.rows : rows.size();
  std::vector<float> values(count * matrix.cols);
  const size_t bytes = values.size() * sizeof(float);
  ES_ASSIGN_OR_RETURN(const Buffer list, backend.Allocate(rows.bytes(), kernels::Memory::kDevice));
  ES_ASSIGN_OR_RETURN(const Buffer packed, backend.Allocate(bytes, kernels::Memory::kDevice));
  const kernels::RowCopy copy{.from = matrix,
                              .to = {.data = packed.data(), .rows = count, .cols = matrix.cols},
                              .from_rows = rows.At(list.data())};
  ES_RETURN_IF_ERROR(backend.Copy(rows.data(), list.data(), rows.bytes()));
  ES_RETURN_IF_ERROR(backend.CopyRows({&copy, 1}));
  ES_RETURN_IF_ERROR(backend.Copy(packed.data(), values.data(), bytes));
  ES_RETURN_IF_ERROR(backend.Wait());
  return values;
}

class RelativeError {
 public:
  void Add(double got, double want) {
    difference_ += (got - want) * (got - want);
    size_ += want * want;
  }
  double value() const {
    return std::isnan(difference_) ? INFINITY : std::sqrt(difference_ / size_);
  }

 private:
  double difference_ = 0;
  double size_ = 0;
};

// One table's step, as the device saw it.
struct Record {
  std::vector<int64_t> offsets;
  std::vector<int64_t> touched;  // Ascending. The three arrays below have these rows.
  std::vector<float> before;
  std::vector<float> after;
  std::vector<float> accumulator;
  std::vector<float> output;
  std::vector<float> gradient;
};

Errors Compare(const Record& record, const std::vector<int64_t>& ids, int64_t dim,
               const Workload& workload) {
  const bool mean = workload.pooling == Pooling::kMean;
  RelativeError output;
  std::vector<double> gradients(record.before.size());
  std::vector<double> pooled(dim);
  for (size_t bag = 0; bag + 1 < record.offsets.size(); ++bag) {
    const int64_t begin = record.offsets[bag];
    const int64_t end = record.offsets[bag + 1];
    const double factor = mean ? 1.0 / static_cast<double>(end - begin) : 1;
    std::ranges::fill(pooled, 0);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = std::ranges::lower_bound(record.touched, ids[i]) - record.touched.begin();
      for (int64_t c = 0; c < dim; ++c) {
        pooled[c] += factor * record.before[row * dim + c];
        gradients[row * dim + c] += factor * record.gradient[bag * dim + c];
      }
    }
    for (int64_t c = 0; c < dim; ++c) output.Add(record.output[bag * dim + c], pooled[c]);
  }

  // Adam's first step is Adagrad's, but for the bias correction's effect on eps.
  const Optimizer& optimizer = workload.optimizer;
  const bool rowwise = optimizer.kind == Optimizer::Kind::kRowwiseAdagrad;
  const bool adam = optimizer.kind == Optimizer::Kind::kAdam;
  const double eps = adam ? optimizer.eps / std::sqrt(1.0 - optimizer.beta2) : optimizer.eps;
  RelativeError weights;
  RelativeError accumulator;
  for (size_t row = 0; row < record.touched.size(); ++row) {
    const double* g = &gradients[row * dim];
    const double mean_square = std::inner_product(g, g + dim, g, 0.0) / static_cast<double>(dim);
    if (rowwise) accumulator.Add(record.accumulator[row], mean_square);
    for (int64_t c = 0; c < dim; ++c) {
      const double s = rowwise ? mean_square : g[c] * g[c];
      if (!rowwise)
        accumulator.Add(record.accumulator[row * dim + c],
                        adam ? g[c] * (1.0 - optimizer.beta1) : s);
      weights.Add(record.after[row * dim + c],
                  record.before[row * dim + c] - kLearningRate * g[c] / (std::sqrt(s) + eps));
    }
  }
  return {output.value(), weights.value(), accumulator.value()};
}

}  // namespace

absl::StatusOr<Errors> Verify(Problem& problem) {
  Backend& backend = problem.backend();
  const Workload& workload = problem.workload();
  const Problem::Step& step = problem.step(0);
  std::vector<Record> records(workload.tables.size());
  for (size_t t = 0; t < records.size(); ++t) {
    Record& record = records[t];
    record.offsets = BagOffsets(workload, static_cast<int>(t));
    if (workload.pooling == Pooling::kNone) {
      record.offsets.resize(step.host_ids[t].size() + 1);
      std::iota(record.offsets.begin(), record.offsets.end(), 0);
    }
    record.touched = step.host_ids[t];
    std::ranges::sort(record.touched);
    record.touched.erase(std::ranges::unique(record.touched).begin(), record.touched.end());
    ES_ASSIGN_OR_RETURN(record.before,
                        Download(backend, problem.tables()[t].weights, record.touched));
  }

  ES_RETURN_IF_ERROR(problem.Lookup(0));
  ES_RETURN_IF_ERROR(problem.Plan(0));
  ES_RETURN_IF_ERROR(problem.Apply(0));

  std::vector<std::future<Errors>> comparisons;
  for (size_t t = 0; t < records.size(); ++t) {
    Record& record = records[t];
    const kernels::TableView& table = problem.tables()[t];
    const ConstMatrixView state{
        .data = table.state,
        .rows = table.weights.rows,
        .cols = StateShapeOf(table.optimizer.kind, table.weights.cols).width};
    ES_ASSIGN_OR_RETURN(record.after, Download(backend, table.weights, record.touched));
    ES_ASSIGN_OR_RETURN(record.accumulator, Download(backend, state, record.touched));
    ES_ASSIGN_OR_RETURN(record.output, Download(backend, problem.outputs()[t]));
    ES_ASSIGN_OR_RETURN(record.gradient, Download(backend, step.gradients[t]));
    comparisons.push_back(std::async(std::launch::async, Compare, std::cref(record),
                                     std::cref(step.host_ids[t]), table.weights.cols,
                                     std::cref(workload)));
  }
  Errors worst;
  for (std::future<Errors>& comparison : comparisons) {
    const Errors errors = comparison.get();
    worst = {std::max(worst.output, errors.output), std::max(worst.weights, errors.weights),
             std::max(worst.accumulator, errors.accumulator)};
  }

  // A float16 value is within 2^-10 of the float32 one, however it is rounded. A missed update
  // would be an error of 0.017: the learning rate over the weights' deviation.
  constexpr double kFloat32Limit = 1e-5;
  const double limit = workload.dtype == DType::kFloat32 ? kFloat32Limit : 0x1p-10;
  if (std::max(worst.output, worst.weights) > limit || worst.accumulator > kFloat32Limit) {
    return absl::InternalError(
        absl::StrFormat("wrong result: errors of %g in outputs, %g in weights, %g in accumulators",
                        worst.output, worst.weights, worst.accumulator));
  }
  return worst;
}

}  // namespace embedshard::benchmarks
