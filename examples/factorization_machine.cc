#include "examples/factorization_machine.h"

#include <array>
#include <cmath>

#include "kernels/rules/random.h"

namespace embedshard::examples {
namespace {

constexpr int64_t kFields = Click::kCounts + Click::kCategories;

// Small counts stand for themselves. Larger ones share buckets that widen as they grow.
int64_t BucketOf(int32_t count) {
  return count <= 2 ? count : 2 + static_cast<int64_t>(std::pow(std::log(count), 2));
}

void AppendIds(const Click& click, int64_t rows, std::vector<int64_t>& ids) {
  uint64_t field = 0;
  const auto append = [&](int64_t value) {
    ids.push_back(static_cast<int64_t>(kernels::Derive(field++, value) % rows));
  };
  for (const int32_t count : click.counts) append(BucketOf(count));
  for (const uint32_t category : click.categories) append(category);
}

}  // namespace

absl::StatusOr<FactorizationMachine> FactorizationMachine::Create(const Fleet& fleet,
                                                                  const ModelOptions& options) {
  const Optimizer optimizer = Optimizer::RowwiseAdagrad(options.lr);
  ES_ASSIGN_OR_RETURN(Table features, fleet.CreateTable({.name = options.name + "_features",
                                                         .rows = options.rows,
                                                         .dim = options.dim,
                                                         .optimizer = optimizer,
                                                         .sharding = Sharding::kRows,
                                                         .init = Initializer::Normal(0, 0.01F),
                                                         .seed = options.seed}));
  ES_ASSIGN_OR_RETURN(Table bias, fleet.CreateTable({.name = options.name + "_bias",
                                                     .rows = 1,
                                                     .dim = 1,
                                                     .optimizer = optimizer,
                                                     .init = Initializer::Constant(0)}));
  return FactorizationMachine(fleet, std::move(features), std::move(bias));
}

absl::Status FactorizationMachine::Predict(std::span<const Click> clicks, std::span<float> logits) {
  return Forward(clicks, logits, nullptr);
}

absl::Status FactorizationMachine::Forward(std::span<const Click> clicks, std::span<float> logits,
                                           std::vector<SavedFeature>* saved) {
  const int64_t dim = features_.definition().dim;
  ids_.clear();
  for (const Click& click : clicks) AppendIds(click, features_.definition().rows, ids_);
  rows_.resize(ids_.size() * dim);

  const std::array<int64_t, 1> bias_id = {0};
  float bias = 0;
  const std::array<Feature, 2> features = {{{features_, {.ids = ids_}}, {bias_, {.ids = bias_id}}}};
  const std::array outputs = {
      MatrixView{.data = rows_.data(), .rows = std::ssize(ids_), .cols = dim},
      MatrixView{.data = &bias, .rows = 1, .cols = 1}};
  ES_RETURN_IF_ERROR(fleet_.Lookup(features, outputs, saved));

  // The sum over pairs is half of the square of the sum, less the sum of the squares.
  sums_.assign(clicks.size() * dim, 0);
  for (size_t i = 0; i < clicks.size(); ++i) {
    float* sum = &sums_[i * dim];
    float pairs = 0;
    for (int64_t field = 0; field < kFields; ++field) {
      const float* row = &rows_[(i * kFields + field) * dim];
      for (int64_t c = 0; c < dim; ++c) sum[c] += row[c];
      for (int64_t c = 1; c < dim; ++c) pairs -= row[c] * row[c];
    }
    for (int64_t c = 1; c < dim; ++c) pairs += sum[c] * sum[c];
    logits[i] = bias + sum[0] + pairs / 2;
  }
  return absl::OkStatus();
}

absl::Status FactorizationMachine::Train(std::span<const Click> clicks, std::span<float> logits) {
  std::vector<SavedFeature> saved;
  ES_RETURN_IF_ERROR(Forward(clicks, logits, &saved));

  const int64_t dim = features_.definition().dim;
  float bias_gradient = 0;
  for (size_t i = 0; i < clicks.size(); ++i) {
    const float probability = 1 / (1 + std::exp(-logits[i]));
    const float slope = (probability - (clicks[i].clicked ? 1.0F : 0.0F)) / clicks.size();
    const float* sum = &sums_[i * dim];
    bias_gradient += slope;
    for (int64_t field = 0; field < kFields; ++field) {
      float* row = &rows_[(i * kFields + field) * dim];
      row[0] = slope;
      for (int64_t c = 1; c < dim; ++c) row[c] = slope * (sum[c] - row[c]);
    }
  }
  const std::array gradients = {
      ConstMatrixView{.data = rows_.data(), .rows = std::ssize(ids_), .cols = dim},
      ConstMatrixView{.data = &bias_gradient, .rows = 1, .cols = 1}};
  return fleet_.Update(saved, gradients);
}

}  // namespace embedshard::examples
