#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "kernels/rules/initial_values.h"
#include "tests/kernels/comparison.h"
#include "tests/kernels/device_batch.h"
#include "tests/kernels/fixture.h"

namespace embedshard::kernels {
namespace {

// The weights start poisoned.
TableValues Initialized(Backend& backend, const HostTable& table, const Initializer& init) {
  const Scenario scenario{.tables = {table}};
  const DeviceBatch device(backend, scenario);
  Must(backend.Initialize(device.batch().tables[0], init));
  return device.ReadTable(0);
}

// Kolmogorov and Smirnov's statistic, times the root of the count. A true sample exceeds 2.5 about
// once in 100,000 times.
template <typename Cdf>
double DistanceFrom(std::vector<float> values, Cdf cdf) {
  std::ranges::sort(values);
  const auto n = static_cast<double>(values.size());
  double distance = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    distance = std::max(distance, std::abs(cdf(values[i]) - (static_cast<double>(i) + 0.5) / n));
  }
  return distance * std::sqrt(n);
}

TEST_P(BackendTest, InitialValuesHaveTheBitsOfTheHostFormula) {
  for (const Initializer& init : {Initializer::Constant(0.3F), Initializer::Uniform(-0.7F, 0.1F),
                                  Initializer::Normal(0.2F, 1.3F), Initializer::Normal(0, 1e-5F)}) {
    for (const DType dtype : kDTypes) {
      for (const int64_t dim : {1, 7, 64, 4096}) {
        const HostTable table{.rows = 12'000 / dim + 1, .dim = dim, .dtype = dtype, .key = 42};
        std::vector<float> want(table.rows * dim);
        for (int64_t i = 0; i < std::ssize(want); ++i) {
          want[i] = RoundTo(dtype, InitialValue(init, Derive(table.key, i / dim), i % dim));
        }
        ASSERT_TRUE(SameBits(Initialized(backend(), table, init).weights, want))
            << Describe(table) << ", kind " << static_cast<int>(init.kind);
      }
    }
  }
}

TEST_P(BackendTest, AnIdsInitialValuesDoNotDependOnThePlacement) {
  constexpr int64_t kIds = 420;
  constexpr int64_t kDim = 5;
  const std::vector<float> whole =
      Initialized(backend(), {.rows = kIds, .dim = kDim, .key = 7}, {}).weights;
  for (const int32_t partitions : {2, 3, 7}) {
    const Placement placement{partitions};
    std::vector<std::vector<float>> shards(partitions);
    for (int32_t partition = 0; partition < partitions; ++partition) {
      const HostTable table{.rows = kIds / partitions,
                            .dim = kDim,
                            .key = 7,
                            .placement = placement,
                            .partition = partition};
      shards[partition] = Initialized(backend(), table, {}).weights;
    }
    std::vector<float> joined;
    for (int64_t id = 0; id < kIds; ++id) {
      const auto row = shards[placement.PartitionOf(id)].begin() + placement.RowOf(id) * kDim;
      joined.insert(joined.end(), row, row + kDim);
    }
    EXPECT_TRUE(SameBits(joined, whole)) << partitions << " parts";
  }
}

TEST_P(BackendTest, InitialValuesHaveTheirDistribution) {
  const HostTable table{.rows = 4000, .dim = 64, .key = TableKey("items", 0)};
  const std::vector<float> uniform =
      Initialized(backend(), table, Initializer::Uniform(-1, 3)).weights;
  EXPECT_LT(DistanceFrom(uniform, [](double x) { return (x + 1) / 4; }), 2.5);
  EXPECT_GE(std::ranges::min(uniform), -1);
  EXPECT_LE(std::ranges::max(uniform), 3);

  const std::vector<float> normal =
      Initialized(backend(), table, Initializer::Normal(2, 3)).weights;
  const auto cdf = [](double x) { return std::erfc((2 - x) / 3 / std::numbers::sqrt2) / 2; };
  EXPECT_LT(DistanceFrom(normal, cdf), 2.5);
  // The mean product of independent standard normals has a deviation of 1 / sqrt(n).
  for (const size_t lag : {1, 2, 64}) {
    double products = 0;
    for (size_t i = lag; i < normal.size(); ++i) {
      products += (normal[i] - 2.0) * (normal[i - lag] - 2.0) / 9;
    }
    EXPECT_LT(std::abs(products), 5 * std::sqrt(normal.size())) << "lag " << lag;
  }
}

TEST_P(BackendTest, InitializeResetsEachOptimizersState) {
  using Kind = Optimizer::Kind;
  Generator draw(0);
  for (const Kind kind :
       {Kind::kRowwiseAdagrad, Kind::kAdagrad, Kind::kSgd, Kind::kAdam, Kind::kFtrl}) {
    const HostTable table = draw.Table(33, 6, DType::kFloat32, {kind, 0, 1, 0.25F});
    const TableValues got = Initialized(backend(), table, {});
    EXPECT_TRUE(SameBits(
        got.state, std::vector<float>(table.values.state.size(), kind == Kind::kAdam ? 0 : 0.25F)));
    EXPECT_TRUE(SameBits(got.second_state, std::vector<float>(table.values.second_state.size())));
  }
}

TEST_P(BackendTest, InitializeSkipsNullStateAndEmptyTables) {
  for (const int64_t rows : {0, 3}) {
    const DeviceMatrix weights(backend(), DType::kFloat32, rows, 2);
    Must(backend().Initialize({.weights = weights.view(), .optimizer = Optimizer::Adam()},
                              Initializer::Constant(4)));
    EXPECT_TRUE(SameBits(weights.Read(), std::vector<float>(rows * 2, 4)));
  }
}

TEST(InitializerTest, ThePortableFunctionsAreAccurateForEveryInputThatTheyGet) {
  double log_error = 0;
  double sin_error = 0;
  for (uint32_t i = 0; i < 1U << 23; ++i) {
    const double u = UnitInterval(i << 9);
    const auto angle = static_cast<float>((u - 0.5) * std::numbers::pi);
    log_error = std::max(log_error, std::abs(PortableLog(static_cast<float>(u)) / std::log(u) - 1));
    sin_error = std::max(sin_error, std::abs(PortableSin(angle) - std::sin(double{angle})));
  }
  // A few float32 roundings.
  EXPECT_LT(log_error, 5e-7);
  EXPECT_LT(sin_error, 5e-7);
}

}  // namespace
}  // namespace embedshard::kernels
