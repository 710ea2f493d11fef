// Stored rows: their types, their initial values, and reading and writing them at any size.

#include <algorithm>
#include <cmath>

#include "kernels/rules/half.h"
#include "kernels/rules/initial_values.h"
#include "tests/end_to_end/fixture.h"

namespace embedshard {
namespace {

using testing::Each;
using testing::ElementsAre;

class RowsTest : public FleetTest {};

TEST_P(RowsTest, InitialValuesDependOnlyOnNameSeedIdAndColumn) {
  const Table table = Create({.name = "t", .rows = 100, .dim = 3, .seed = 5});
  Floats want;
  for (uint32_t i = 0; i < 300; ++i) {
    want.push_back(
        kernels::InitialValue({}, kernels::Derive(kernels::TableKey("t", 5), i / 3), i % 3));
  }
  EXPECT_EQ(WeightsOf(table, Iota(100)), want);
}

TEST_P(RowsTest, WritingOneFieldLeavesTheOthersAlone) {
  const Table table = Create({"t", 9, 2, Optimizer::Adam(), {}, {}, {}, Initializer::Constant(7)});
  const std::vector<int32_t> ids = {8, 0, 4};
  const Floats transposed = {1, 2, 3, 4, 5, 6};
  ASSERT_OK(table.Write(ids, {.exp_avg_sq = ConstMatrixView{transposed.data(), {}, 3, 2, 1, 3}}));

  std::vector<Floats> got(3, Floats(8, NAN));
  ASSERT_OK(table.Read(Ids{0, 8, 1, 0}, {.weights = ViewOf(got[0], 2),
                                         .exp_avg = ViewOf(got[1], 2),
                                         .exp_avg_sq = ViewOf(got[2], 2)}));
  EXPECT_THAT(got, ElementsAre(Each(7), Each(0), ElementsAre(2, 5, 1, 4, 0, 0, 2, 5)));
}

TEST_P(RowsTest, BadWritesChangeNothing) {
  const Table table = Create({"t", 9, 1, {}, DType::kFloat16, {}, {}, Initializer::Constant(7)});
  const Ids ids = {0, 1, 2};
  const Floats good = {1, 2, 3};
  EXPECT_FAILS(table.Write(Ids{4, 1, 4}, {ViewOf(good, 1)}), kInvalidArgument,
               "table 't': ids[2] is 4, as is ids[0]");
  EXPECT_FAILS(table.Write(ids, {ViewOf(Floats{1, 2, 1e6}, 1)}), kInvalidArgument,
               "weights[2, 0] is 1e+06");
  EXPECT_FAILS(table.Write(ids, {ViewOf(good, 1), ViewOf(Floats{1, -1, 1}, 1)}), kInvalidArgument,
               "accumulator[1, 0] is -1");
  EXPECT_FAILS(table.Write(ids, {.exp_avg = ViewOf(good, 1)}), kInvalidArgument,
               "keeps no exp_avg");
  EXPECT_FAILS(table.Write(ids, {ViewOf(good, 3)}), kInvalidArgument,
               "weights is 1 x 3, want 3 x 1");
  EXPECT_FAILS(table.Write(ids, {}), kInvalidArgument, "got no weights");
  EXPECT_THAT(WeightsOf(table, Iota(9)), Each(7));
}

TEST_P(RowsTest, SixteenBitOutputsAreRoundedOnceAfterFloat32Sums) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    // At `big` the type's values are 2 apart, so adding 1 in it changes nothing.
    const float big = dtype == DType::kFloat16 ? 2048 : 256;
    const Table table = Create({NameOf(dtype), 5, 1, {}, dtype});
    const Ids ids = Iota(5);
    const Ids offsets = {0, 5, 5};
    ASSERT_OK(table.Write(ids, {ViewOf(Floats{big, 1, 1, 1, 1}, 1)}));
    for (const bool by_rows : {false, true}) {
      std::vector<uint16_t> output(3, 0xABCD);  // The middle element lies between the rows.
      ASSERT_OK(table.Lookup(
          {.ids = ids, .offsets = offsets, .pooling = Pooling::kSum, .by_rows = by_rows},
          {output.data(), dtype, 2, 1, /*row_stride=*/2}));
      EXPECT_EQ(kernels::LoadElement(output.data(), dtype, 0), big + 4);
      EXPECT_EQ(output[1], 0xABCD);
      EXPECT_EQ(output[2], 0);
    }
    EXPECT_THAT(LookUp(table, {Ids{1, 0}}), ElementsAre(1, big));
  }
}

TEST_P(RowsTest, ASavedLookupOwnsItsIdsAndRemembersWhichWonTheMax) {
  const Table table = Create({"t", 3, 1, Optimizer::Sgd(1)});
  ASSERT_OK(table.Write(Iota(3), {ViewOf(Floats{1, 5, 2}, 1)}));
  Ids ids = Iota(3);
  Ids offsets = {0, 3};
  Floats output(1);
  std::vector<SavedFeature> saved;
  ASSERT_OK(fleet().Lookup(std::vector<Feature>{{table, {ids, offsets, Pooling::kMax}}},
                           std::vector{ViewOf(output, 1)}, &saved));
  ids = {-1, -1, -1};
  offsets = {-1, -1};
  ASSERT_OK(table.Write(Ids{2}, {ViewOf(Floats{9}, 1)}));
  ASSERT_OK(fleet().Update(saved, std::vector<ConstMatrixView>{ViewOf(output, 1)}));
  EXPECT_THAT(WeightsOf(table, Iota(3)), ElementsAre(1, 0, 9));
}

INSTANTIATE_TEST_SUITE_P(Fleets, RowsTest, testing::ValuesIn(TypicalArrangements()),
                         NameOfArrangement);

// Each of these needs a little over 4 GiB. Whole tables, so that one shard sees their full size.
class LargeTableTest : public FleetTest {
 protected:
  void TearDown() override {
    if (IsSkipped()) return;
    EXPECT_OK(fleet().DropTable("large"));
  }
};

TEST_P(LargeTableTest, TheLastRowPastElementTwoToThe31IsTheOneThatChanges) {
  constexpr int64_t kLast = int64_t{1} << 24;
  const Table table = Create({"large",
                              kLast + 1,
                              128,
                              Optimizer::RowwiseAdagrad(0.25F),
                              DType::kFloat16,
                              {},
                              {},
                              Initializer::Constant(1)});
  const Ids wide = {kLast};
  const std::vector<int32_t> narrow = {kLast};
  ASSERT_OK(table.Update({wide}, ViewOf(Floats(128, 2), 128)));
  ASSERT_OK(table.Update({narrow}, ViewOf(Floats(128, 2), 128), /*lr=*/0));
  EXPECT_THAT(LookUp(table, {wide}), Each(0.75));
  EXPECT_THAT(LookUp(table, {narrow}), Each(0.75));

  // The rows that an offset cut to 32 bits, or a float's 24, would reach instead.
  EXPECT_THAT(WeightsOf(table, {0, 1, kLast / 2, kLast / 4, kLast - 1}), Each(1));
  const Floats accumulators = AccumulatorsOf(table, Iota(kLast + 1));
  EXPECT_EQ(accumulators.back(), 8);
  EXPECT_EQ(std::ranges::count(accumulators, 0), kLast);
}

TEST_P(LargeTableTest, OverTwoGibibytesAreWrittenAndReadBack) {
  constexpr int64_t kRows = 550'503;  // 2.1 GiB.
  constexpr int64_t kDim = 1024;
  const Table table =
      Create({"large", kRows, kDim, Optimizer::Sgd(), {}, {}, {}, Initializer::Constant(-1)});
  // Row r is r, r + 1, r + 2, ...: a sliding window, so that only the copy read back takes memory.
  Floats counting(kRows + kDim);
  std::iota(counting.begin(), counting.end(), 0.0F);
  const Ids ids = Iota(kRows);
  ASSERT_OK(
      table.Write(ids, {ConstMatrixView{counting.data(), {}, kRows, kDim, /*row_stride=*/1}}));

  const Floats weights = WeightsOf(table, ids);
  for (int64_t row = 0; row < kRows; ++row) {
    ASSERT_TRUE(std::equal(&counting[row], &counting[row + kDim], &weights[row * kDim])) << row;
  }
}

INSTANTIATE_TEST_SUITE_P(Fleets, LargeTableTest,
                         testing::Values(Arrangement{false, 2, Sharding::kTable},
                                         Arrangement{true, 2, Sharding::kTable}),
                         NameOfArrangement);

}  // namespace
}  // namespace embedshard
