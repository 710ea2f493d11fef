// Stochastic rounding of 16-bit tables.
#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <vector>

#include "kernels/rules/half.h"
#include "kernels/rules/update_rule.h"
#include "tests/kernels/comparison.h"
#include "tests/kernels/device_batch.h"
#include "tests/kernels/fixture.h"

namespace embedshard::kernels {
namespace {

// Every weight is `start`, and each step of SGD adds `change` to it.
Scenario Drift(DType dtype, int64_t rows, int64_t dim, float start, float change) {
  std::vector<int64_t> ids(rows);
  std::iota(ids.begin(), ids.end(), 0);
  return {{{.rows = rows,
            .dim = dim,
            .dtype = dtype,
            .values = {std::vector<float>(rows * dim, start)},
            .optimizer = Optimizer::Sgd(),
            .step = {.lr = 1},
            .key = TableKey("drift", 0)}},
          {{.ids = ids, .gradient = std::vector<float>(rows * dim, -change)}}};
}

std::vector<float> AfterSteps(Backend& backend, const Scenario& scenario, int steps) {
  DeviceBatch device(backend, scenario);
  const std::unique_ptr<Plan> plan = backend.NewPlan();
  device.MakePlan(*plan);
  for (int i = 0; i < steps; ++i) {
    device.Apply(*plan);
    ++device.step(0).number;
  }
  return device.ReadTable(0).weights;
}

// A step from `start` of `fraction` of the way to its neighbour, `spacing` off.
void ExpectUnbiased(Backend& backend, DType dtype, float start, float spacing, float fraction) {
  const std::vector<float> weights =
      AfterSteps(backend, Drift(dtype, 256, 64, start, spacing * fraction), 1);
  const int64_t moved = std::ranges::count(weights, start + spacing);
  EXPECT_EQ(moved + std::ranges::count(weights, start), std::ssize(weights));
  // Five standard deviations of a binomial count.
  const auto n = static_cast<double>(weights.size());
  EXPECT_NEAR(static_cast<double>(moved), n * fraction,
              5 * std::sqrt(n * fraction * (1 - fraction)))
      << "from " << start << " by " << spacing;
}

TEST_P(BackendTest, RoundingMovesAWeightAsOftenAsTheFractionDropped) {
  for (const float fraction : {0.03125F, 0.25F, 0.875F}) {
    for (const float sign : {1.0F, -1.0F}) {
      ExpectUnbiased(backend(), DType::kFloat16, sign, sign * 0x1p-10F, fraction);
      ExpectUnbiased(backend(), DType::kFloat16, sign, -sign * 0x1p-11F, fraction);
      ExpectUnbiased(backend(), DType::kBFloat16, sign, sign * 0x1p-7F, fraction);
    }
  }
}

TEST_P(BackendTest, RoundingIsUnbiasedAmongSubnormals) {
  for (const float start : {0.0F, 5 * 0x1p-24F, -3 * 0x1p-24F, 1023 * 0x1p-24F}) {
    ExpectUnbiased(backend(), DType::kFloat16, start, 0x1p-24F, 0.25F);
  }
  ExpectUnbiased(backend(), DType::kBFloat16, 3 * 0x1p-133F, 0x1p-133F, 0.25F);
}

template <typename Half>
void ExpectTheSharedRounding(Backend& backend, DType dtype, int64_t dim, int lowest_exponent,
                             int highest_exponent) {
  constexpr int64_t kRows = 100;
  Generator draw(dim);
  Scenario scenario = Drift(dtype, kRows, dim, 0, 0);
  const HostTable& table = scenario.tables[0];
  const UpdateRule rule({.weights = {.cols = dim}, .key = table.key}, table.step);
  std::vector<float> want;
  for (float& gradient : scenario.features[0].gradient) {
    const auto exponent = static_cast<int>(draw.Between(lowest_exponent, highest_exponent));
    const auto value = static_cast<float>(std::ldexp(draw.Unit() - 0.5, exponent));
    const uint32_t bits = RoundingBits(rule.RoundingKey(std::ssize(want) / dim), want.size() % dim);
    gradient = -value;
    want.push_back(Half::ToFloat(Half::Stochastic(value + 0.0F, bits)));
  }
  EXPECT_TRUE(SameBits(AfterSteps(backend, scenario, 1), want)) << "dim " << dim;
}

TEST_P(BackendTest, RoundingGivesTheBitsOfTheSharedRuleAtEveryMagnitude) {
  for (const int64_t dim : {7, 128}) {
    ExpectTheSharedRounding<Float16>(backend(), DType::kFloat16, dim, -30, 16);
    ExpectTheSharedRounding<BFloat16>(backend(), DType::kBFloat16, dim, -130, 127);
  }
}

TEST_P(BackendTest, ALargeNumberOfStepsTooSmallToRoundToStillAddUp) {
  const Scenario scenario = Drift(DType::kFloat16, 64, 64, 1, -0x1p-13F);
  const std::vector<float> weights = AfterSteps(backend(), scenario, 1024);
  // Each step moves a weight by 2^-11 with probability 1/4. So a weight's deviation is
  // 2^-11 sqrt(1024 * 3 / 16) = 0.0068, and that of the mean is 64 times less.
  const double mean = std::accumulate(weights.begin(), weights.end(), 0.0) / 4096;
  EXPECT_NEAR(mean, 0.875, 5 * 0.0068 / 64);
  double squares = 0;
  for (const float weight : weights) squares += (weight - mean) * (weight - mean);
  EXPECT_NEAR(std::sqrt(squares / 4096), 0.0068, 0.0005) << "the steps are not independent";
  EXPECT_TRUE(SameBits(AfterSteps(backend(), scenario, 1024), weights));
}

TEST_P(BackendTest, RoundingRepeatsOnlyForTheSameKeyAndStep) {
  Scenario scenario = Drift(DType::kFloat16, 8, 64, 1, 0x1p-11F);
  const std::vector<float> first = AfterSteps(backend(), scenario, 1);
  EXPECT_TRUE(SameBits(AfterSteps(backend(), scenario, 1), first));
  scenario.tables[0].step.number = 2;
  EXPECT_FALSE(SameBits(AfterSteps(backend(), scenario, 1), first));
  scenario.tables[0].step.number = 1;
  scenario.tables[0].key = TableKey("drift", 1);
  EXPECT_FALSE(SameBits(AfterSteps(backend(), scenario, 1), first));
}

TEST_P(BackendTest, RoundingDependsOnTheIdAndColumnAndNotOnThePlacement) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (const int64_t dim : {3, 128, 1030}) {
      constexpr float kChange = 0x3p-12F;
      Scenario scenario = Drift(dtype, 10, dim, 1, kChange);
      HostTable& table = scenario.tables[0];
      const UpdateRule rule({.weights = {.cols = dim}, .key = table.key}, table.step);
      for (const int32_t partitions : {1, 3}) {
        table.placement.partitions = partitions;
        table.partition = partitions - 1;
        std::vector<float> want;
        for (int64_t i = 0; i < table.rows * dim; ++i) {
          const int64_t id = table.placement.IdOf(table.partition, i / dim);
          const uint32_t random = RoundingBits(rule.RoundingKey(id), i % dim);
          want.push_back(dtype == DType::kFloat16
                             ? Float16::ToFloat(Float16::Stochastic(1 + kChange, random))
                             : BFloat16::ToFloat(BFloat16::Stochastic(1 + kChange, random)));
        }
        EXPECT_TRUE(SameBits(AfterSteps(backend(), scenario, 1), want))
            << dim << ", " << partitions;
      }
    }
  }
}

}  // namespace
}  // namespace embedshard::kernels
