// Rendle's factorization machine, with every parameter in the fleet's tables.
//
// Each of a click's 39 fields names a row, which holds a weight w and a vector of factors v:
//   logit = bias + (the sum of w[i] over fields) + (the sum of v[i] . v[j] over pairs of fields)
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "embedshard/client.h"
#include "examples/click.h"

namespace embedshard::examples {

struct ModelOptions {
  std::string name = "fm";  // Its tables are NAME_features and NAME_bias.
  int64_t rows = 1 << 20;   // What the fields' values are hashed into.
  int64_t dim = 17;         // The weight and the factors.
  float lr = 0.01F;
  uint64_t seed = 0;
};

// One thread at a time may call it.
class FactorizationMachine {
 public:
  // Creates the tables, or goes on from what they hold if they exist.
  static absl::StatusOr<FactorizationMachine> Create(const Fleet& fleet,
                                                     const ModelOptions& options);

  // Writes one logit for each click. Changes no row.
  absl::Status Predict(std::span<const Click> clicks, std::span<float> logits);

  // Predicts, then takes one step down the gradient of the mean log loss.
  absl::Status Train(std::span<const Click> clicks, std::span<float> logits);

 private:
  FactorizationMachine(Fleet fleet, Table features, Table bias)
      : fleet_(std::move(fleet)), features_(std::move(features)), bias_(std::move(bias)) {}

  absl::Status Forward(std::span<const Click> clicks, std::span<float> logits,
                       std::vector<SavedFeature>* saved);

  Fleet fleet_;
  Table features_;
  Table bias_;

  // Of the latest batch.
  std::vector<int64_t> ids_;  // clicks x fields.
  std::vector<float> rows_;   // clicks x fields x dim. The backward pass leaves gradients here.
  std::vector<float> sums_;   // clicks x dim: each click's rows, summed.
};

}  // namespace embedshard::examples
