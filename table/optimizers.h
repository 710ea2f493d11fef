// What all interfaces need to know of each optimizer. kernels/rules/update_rule.h has the rules.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/optimizer.h"
#include "table/definition.h"

namespace embedshard {

// The arrays of a table: its weights, and what the optimizers keep.
enum class RowField : uint8_t { kWeights, kAccumulator, kExpAvg, kExpAvgSq, kLinear };

struct OptimizerKind {
  const char* name;
  Optimizer defaults;
  std::vector<RowField> state;  // In the order of the kernels' arrays.
};

// In the order of Optimizer::Kind.
std::span<const OptimizerKind> OptimizerKinds();
const OptimizerKind& KindOf(Optimizer::Kind kind);
// With its defaults. INVALID_ARGUMENT lists the names.
absl::StatusOr<Optimizer> OptimizerNamed(std::string_view name);

// One of an optimizer's numbers, which has this name in every interface.
struct OptimizerSetting {
  enum class Range : uint8_t { kNotNegative, kPositive, kBelowOne };

  const char* name;
  float Optimizer::* value;
  Range range = Range::kNotNegative;
};

inline constexpr std::array kOptimizerSettings = {
    OptimizerSetting{"lr", &Optimizer::lr},
    OptimizerSetting{"eps", &Optimizer::eps, OptimizerSetting::Range::kPositive},
    OptimizerSetting{"initial_accumulator", &Optimizer::initial_accumulator},
    OptimizerSetting{"weight_decay", &Optimizer::weight_decay},
    OptimizerSetting{"max_norm", &Optimizer::max_norm},
    OptimizerSetting{"beta1", &Optimizer::beta1, OptimizerSetting::Range::kBelowOne},
    OptimizerSetting{"beta2", &Optimizer::beta2, OptimizerSetting::Range::kBelowOne},
    OptimizerSetting{"l1", &Optimizer::l1},
    OptimizerSetting{"l2", &Optimizer::l2},
    OptimizerSetting{"beta", &Optimizer::beta}};

}  // namespace embedshard
