#include "examples/generated_clicks.h"

#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/rules/random.h"

namespace embedshard::examples {
namespace {

using kernels::Derive;

constexpr double kBaseLogit = -1.5;
constexpr double kLargestEffect = 0.45;  // Of one value on the logit.
constexpr double kMissingShare = 0.1;

// In [0, 1).
double Uniform(uint64_t bits) { return static_cast<double>(bits >> 11) * 0x1p-53; }

// In [1, 2^bits), where the chance of a value falls as 1 / value; or 0, for a missing one.
uint32_t SkewedValue(uint64_t key, int bits) {
  if (Uniform(Derive(key, 0)) < kMissingShare) return 0;
  return static_cast<uint32_t>(std::exp2(bits * Uniform(Derive(key, 1))));
}

double Effect(uint64_t field, uint64_t value) {
  return kLargestEffect * (2 * Uniform(Derive(~field, value)) - 1);
}

Click GenerateClick(uint64_t key) {
  Click click;
  double logit = kBaseLogit;
  int field = 0;
  for (int32_t& count : click.counts) {
    const uint32_t value = SkewedValue(Derive(key, field), 4 + field);
    count = value == 0 ? Click::kNoCount : static_cast<int32_t>(value - 1);
    logit += Effect(field++, std::bit_width(value));
  }
  for (uint32_t& category : click.categories) {
    const uint32_t value = SkewedValue(Derive(key, field), 2 + field % 16);
    category = value == 0 ? Click::kNoCategory : static_cast<uint32_t>(Derive(field, value));
    logit += Effect(field++, value);
  }
  click.clicked = Uniform(Derive(key, field)) < 1 / (1 + std::exp(-logit));
  return click;
}

}  // namespace

std::vector<Click> GenerateClicks(size_t count) {
  std::vector<Click> clicks(count);
  for (size_t i = 0; i < count; ++i) clicks[i] = GenerateClick(kernels::Mix(i));
  return clicks;
}

}  // namespace embedshard::examples
