#include "table/optimizers.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace embedshard {

std::span<const OptimizerKind> OptimizerKinds() {
  using enum RowField;
  static const auto* const kKinds = new std::vector<OptimizerKind>{
      {"rowwise_adagrad", Optimizer::RowwiseAdagrad(), {kAccumulator}},
      {"adagrad", Optimizer::Adagrad(), {kAccumulator}},
      {"sgd", Optimizer::Sgd(), {}},
      {"adam", Optimizer::Adam(), {kExpAvg, kExpAvgSq}},
      {"ftrl", Optimizer::Ftrl(), {kAccumulator, kLinear}}};
  return *kKinds;
}

const OptimizerKind& KindOf(Optimizer::Kind kind) {
  return OptimizerKinds()[static_cast<size_t>(kind)];
}

const char* NameOf(Optimizer::Kind kind) { return KindOf(kind).name; }

absl::StatusOr<Optimizer> OptimizerNamed(std::string_view name) {
  std::string names;
  for (const OptimizerKind& kind : OptimizerKinds()) {
    if (name == kind.name) return kind.defaults;
    absl::StrAppend(&names, names.empty() ? "" : ", ", kind.name);
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "optimizer is '", absl::CHexEscape(std::string(name)), "', want one of ", names));
}

}  // namespace embedshard
