// What must not change a single bit. The values are fine, so any change of order would.
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "tests/kernels/comparison.h"
#include "tests/kernels/device_batch.h"
#include "tests/kernels/fixture.h"

namespace embedshard::kernels {
namespace {

// A table for each pooling and one for them all, with skewed ids and contiguous arrays.
Scenario EachPooling(Generator& draw, int64_t dim, DType dtype, int64_t id_count) {
  Scenario scenario{.tables = {draw.Table(30, dim, dtype)}};
  for (const Pooling pooling : kPoolings) {
    scenario.tables.push_back(draw.Table(30, dim, dtype));
    for (const int32_t table : {0, static_cast<int32_t>(scenario.tables.size() - 1)}) {
      const std::vector<int64_t> offsets = draw.DrawOffsets(id_count, Bags::kUneven);
      draw.AddFeature(scenario, table, pooling, draw.DrawIds(id_count, 30, Ids::kSkewed), offsets);
    }
  }
  return scenario;
}

void ExpectLayoutsChangeNoBit(Backend& backend, int64_t dim, DType dtype, int64_t id_count) {
  Generator draw(dim);
  Scenario scenario = EachPooling(draw, dim, dtype, id_count);
  const std::vector<float> want = AllResults(backend, scenario);
  for (const Layout layout : {Layout::kUnaligned, Layout::kPaddedByOne, Layout::kPaddedByEight,
                              Layout::kRowsReversed, Layout::kTransposed, Layout::kReversed}) {
    const Layout written = layout <= Layout::kRowsReversed ? layout : Layout::kContiguous;
    for (HostTable& table : scenario.tables) table.sum_layout = written;
    for (HostFeature& feature : scenario.features) {
      feature.gradient_layout = layout;
      feature.output_layout = written;
    }
    EXPECT_TRUE(SameBits(AllResults(backend, scenario), want))
        << "dim " << dim << ", type " << static_cast<int>(dtype) << ", layout "
        << static_cast<int>(layout);
  }
}

TEST_P(BackendTest, StridesAndAlignmentChangeNoBit) {
  ExpectLayoutsChangeNoBit(backend(), 7, DType::kBFloat16, 150);
  ExpectLayoutsChangeNoBit(backend(), 64, DType::kFloat32, 150);
  ExpectLayoutsChangeNoBit(backend(), 128, DType::kFloat16, 150);
}

TEST_P(BackendTest, StridesAndAlignmentChangeNoBitOfLargeBatches) {
  for (const DType dtype : kDTypes) {
    for (const int dim : {1, 8, 36}) ExpectLayoutsChangeNoBit(backend(), dim, dtype, 6000);
    for (const int dim : {130, 512, 2048}) ExpectLayoutsChangeNoBit(backend(), dim, dtype, 100);
  }
}

TEST_P(BackendTest, AGradientWithAStrideOfZeroGivesTheBitsOfItsCopy) {
  for (const int64_t dim : {5, 64}) {
    for (const Layout layout : {Layout::kOneRow, Layout::kOneColumn, Layout::kOneValue}) {
      Generator draw(dim);
      Scenario scenario = EachPooling(draw, dim, draw.Pick(kDTypes), 150);
      for (HostFeature& feature : scenario.features) {
        for (int64_t i = 0; i < std::ssize(feature.gradient); ++i) {
          const int64_t row = layout == Layout::kOneColumn ? i / dim : 0;
          const int64_t col = layout == Layout::kOneRow ? i % dim : 0;
          feature.gradient[i] = feature.gradient[row * dim + col];
        }
      }
      const std::vector<float> want = AllResults(backend(), scenario);
      for (HostFeature& feature : scenario.features) feature.gradient_layout = layout;
      EXPECT_TRUE(SameBits(AllResults(backend(), scenario), want)) << static_cast<int>(layout);
    }
  }
}

TEST_P(BackendTest, TheWidthOfIdsAndOffsetsChangesNoBit) {
  for (int seed = 0; seed < 6; ++seed) {
    Generator draw(seed);
    Scenario scenario = draw.AnyScenario(3, 6, 100, 500);
    const std::vector<float> want = AllResults(backend(), scenario);
    for (HostFeature& feature : scenario.features) {
      feature.wide_ids = !feature.wide_ids;
      feature.wide_offsets = !feature.wide_offsets;
    }
    EXPECT_TRUE(SameBits(AllResults(backend(), scenario), want));
  }
}

TEST_P(BackendTest, AHundredRepeatsOfALargeUpdateGiveIdenticalBits) {
  Generator draw(0);
  Scenario scenario{.tables = {draw.Table(2000, 32), draw.Table(300, 20, DType::kFloat16)}};
  for (const int32_t table : {0, 1, 0}) {
    const int64_t count = table == 0 ? 40'000 : 5000;
    const std::vector<int64_t> offsets = draw.DrawOffsets(count, Bags::kUneven);
    draw.AddFeature(scenario, table, Pooling::kMean,
                    draw.DrawIds(count, scenario.tables[table].rows, Ids::kSkewed), offsets);
  }
  const std::vector<float> want = AllResults(backend(), scenario);
  for (int repeat = 1; repeat < 100; ++repeat) {
    ASSERT_TRUE(SameBits(AllResults(backend(), scenario), want)) << "repeat " << repeat;
  }
}

// A resize moves a table among others.
TEST_P(BackendTest, TheOtherTablesOfAnUpdateChangeNoBitOfATablesSums) {
  for (const auto& [dim, count] : {std::pair{16, 900}, {128, 20'000}, {64, 150'000}}) {
    Generator draw(dim);
    Scenario scenario;
    std::vector<std::vector<float>> sums;
    for (int32_t table = 0; table < 4; ++table) {
      const int64_t ids = table == 0 ? count : 50'000 * table;
      scenario.tables.push_back(draw.Table(500, table == 0 ? dim : 8 * table));
      draw.AddFeature(scenario, table, Pooling::kSum, draw.DrawIds(ids, 500, Ids::kSkewed),
                      draw.DrawOffsets(ids, Bags::kUneven));
      DeviceBatch device(backend(), scenario);
      const std::unique_ptr<Plan> plan = backend().NewPlan();
      device.MakePlan(*plan);
      sums.push_back(device.SumGradients(*plan)[0]);
      EXPECT_TRUE(SameBits(sums.back(), sums[0])) << "dim " << dim << ", beside " << table;
    }
  }
}

TEST_P(BackendTest, APlanIsNotDisturbedByOtherWork) {
  Generator draw(0);
  const Scenario scenario = EachPooling(draw, 16, DType::kFloat32, 3000);
  DeviceBatch device(backend(), scenario);
  device.Lookup();
  const std::unique_ptr<Plan> plan = backend().NewPlan();
  device.MakePlan(*plan);
  const DeviceBatch::Results want = device.SumGradients(*plan);

  ExpectMatchesReference(backend(), draw.AnyScenario(2, 4, 16, 9000));
  const DeviceBatch::Results got = device.SumGradients(*plan);
  for (size_t t = 0; t < want.size(); ++t) EXPECT_TRUE(SameBits(got[t], want[t]));
}

}  // namespace
}  // namespace embedshard::kernels
