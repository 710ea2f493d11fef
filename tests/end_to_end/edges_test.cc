// Inputs that broke other systems. Adagrad's first step does not depend on the size of the
// gradient, so these look at the accumulator as well as the weights.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "kernels/rules/half.h"
#include "tests/end_to_end/fixture.h"

namespace embedshard {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatEq;
using testing::FloatNear;
using testing::Pointwise;

class EdgeTest : public FleetTest {
 protected:
  // Ten rows of 2s, with row-wise Adagrad at a rate of 0.1.
  Table Twos(const std::string& name, int64_t dim, std::optional<int64_t> padding = {}) const {
    return Create({.name = name,
                   .rows = 10,
                   .dim = dim,
                   .optimizer = Optimizer::RowwiseAdagrad(0.1F),
                   .padding_id = padding,
                   .init = Initializer::Constant(2)});
  }

  // No shard has taken a step, and the next good update succeeds.
  void ExpectUnharmed(const Table& table) const {
    for (const TableStatus& status : ValueOf(fleet().ListTables()))
      EXPECT_THAT(status.steps, Each(0));
    EXPECT_THAT(WeightsOf(table, Iota(10)), Each(2));
    EXPECT_THAT(AccumulatorsOf(table, Iota(10)), Each(0));
    const int64_t dim = table.definition().dim;
    ASSERT_OK(table.Update({Ids{1}}, ViewOf(Floats(dim, 3), dim)));
    EXPECT_THAT(AccumulatorsOf(table, {1}), ElementsAre(FloatEq(9)));
  }
};

TEST_P(EdgeTest, AnIdOutsideItsTableIsRefused) {
  const Table first = Twos("first", 2);
  const Table second = Twos("second", 2);
  Floats values(4, 1);
  for (const int64_t id : {int64_t{10}, int64_t{-1}, int64_t{1} << 32}) {
    const Ids ids = {0, id};
    const std::string message = absl::StrCat("table 'first': feature 0: ids[1] is ", id);
    EXPECT_FAILS(first.Lookup({ids}, ViewOf(values, 2)), kInvalidArgument, message);
    const absl::Status status = first.Update({ids}, ViewOf(values, 2));
    EXPECT_FAILS(status, kInvalidArgument, message);
    EXPECT_FALSE(MayHaveBeenApplied(status));
    EXPECT_FAILS(first.Write(ids, {.weights = ViewOf(values, 2)}), kInvalidArgument, "ids[1]");
    EXPECT_FAILS(first.Read(ids, {.weights = ViewOf(values, 2)}), kInvalidArgument, "ids[1]");
  }
  EXPECT_THAT(WeightsOf(second, Iota(10)), Each(2));
  ExpectUnharmed(first);
}

TEST_P(EdgeTest, OffsetsThatDoNotCoverTheIdsInOrderAreRefused) {
  const Table table = Twos("t", 1);
  constexpr int64_t kFar = -1'000'000'000'000;
  const std::vector<std::tuple<int, Ids, std::string>> cases = {
      {3, {0, 2}, "offsets[1] is 2"},
      {5, {0, 3, 2, 5}, "offsets[2] is 2"},
      {5, {0, 9}, "offsets[1] is 9"},
      {5, {kFar, kFar, kFar}, "offsets[0] is -1000000000000"}};
  for (const auto& [count, offsets, message] : cases) {
    const Ids ids = Iota(count);
    Floats values(offsets.size() - 1, 1);
    for (const Pooling pooling : {Pooling::kSum, Pooling::kMax}) {
      EXPECT_FAILS(table.Lookup({ids, offsets, pooling}, ViewOf(values, 1)), kInvalidArgument,
                   message);
      EXPECT_FAILS(table.Update({ids, offsets, pooling}, ViewOf(values, 1)), kInvalidArgument,
                   message);
    }
  }
  ExpectUnharmed(table);
}

TEST_P(EdgeTest, AFeatureAnOffsetShortOfItsGradientStopsTheWholeUpdate) {
  const Table table = Twos("t", 2);
  const Ids ids = Iota(4);
  const Ids whole = {0, 1, 2, 3, 4};
  const Ids shorter = {0, 1, 2, 4};
  const Floats gradient(8, 1);
  const std::vector<Feature> features = {{table, {ids, whole, Pooling::kSum}},
                                         {table, {ids, shorter, Pooling::kSum}}};
  EXPECT_FAILS(fleet().Update(features, std::vector(2, ViewOf(gradient, 2))), kInvalidArgument,
               "table 't': feature 1: the gradient is 4 x 2, want 3 x 2");
  ExpectUnharmed(table);
}

TEST_P(EdgeTest, NonFiniteGradientsAreRefusedAndCounted) {
  const Table table = Twos("t", 2);
  const Ids ids = Iota(10);
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    Floats gradient(20, 1);
    gradient[19] = bad;
    EXPECT_FAILS(table.Update({ids}, ViewOf(gradient, 2)), kInvalidArgument,
                 "table 't': feature 0: gradient[9, 1] is");
  }
  EXPECT_FAILS(table.Update({.ids = Ids{1, 1, 2}, .by_rows = true}, ViewOf(Floats(6, 3e38F), 2)),
               kInvalidArgument, "summed gradient[0, 0] is");
  EXPECT_EQ(servers().Metric(R"(embedshard_non_finite_updates_total{table="t"})"),
            4 * fleet().shard_count());
  ExpectUnharmed(table);
}

TEST_P(EdgeTest, EmptyMeanBagsAreZerosAndTheirGradientsGoNowhere) {
  const Table table = Twos("t", 1);
  const Ids ids = {0, 1, 2, 3, 4};
  const Ids offsets = {0, 0, 1, 1, 5, 5};
  EXPECT_THAT(LookUp(table, {ids, offsets, Pooling::kMean}), ElementsAre(0, 2, 0, 2, 0));
  ASSERT_OK(table.Update({ids, offsets, Pooling::kMean}, ViewOf(Floats{100, 3, 100, 8, 100}, 1)));
  EXPECT_THAT(AccumulatorsOf(table, Iota(6)), ElementsAre(9, 4, 4, 4, 4, 0));
}

TEST_P(EdgeTest, StepsWithFewOrNoIdsCompleteOnEveryShard) {
  const Table table = Twos("t", 2);
  const Ids none;
  int64_t steps = 0;
  for (const Pooling pooling : {Pooling::kSum, Pooling::kMean, Pooling::kMax}) {
    for (const Ids& offsets : {Ids{0}, Ids{0, 0, 0, 0}}) {
      const Floats zeros((offsets.size() - 1) * 2, 0);
      EXPECT_EQ(LookUp(table, {none, offsets, pooling}), zeros);
      ASSERT_OK(table.Update({none, offsets, pooling}, ViewOf(Floats(zeros.size(), 1), 2)));
      ++steps;
    }
  }
  ASSERT_OK(table.Update({none}, ViewOf(Floats(), 2)));
  ASSERT_OK(table.Update({Ids{7}}, ViewOf(Floats{1, 1}, 2)));
  EXPECT_THAT(ValueOf(fleet().ListTables()).at(0).steps, Each(steps + 2));
  EXPECT_THAT(AccumulatorsOf(table, Iota(10)), ElementsAre(0, 0, 0, 0, 0, 0, 0, 1, 0, 0));
}

TEST_P(EdgeTest, AMeanBagSplitOverShardsDividesByItsWholeSize) {
  const Table table = Twos("t", 1);
  const kernels::Placement placement{.partitions = 3};
  const Ids ids = {placement.IdOf(0, 0), placement.IdOf(1, 0), placement.IdOf(0, 1)};
  const Ids offsets = {0, 3};
  EXPECT_THAT(LookUp(table, {ids, offsets, Pooling::kMean}), ElementsAre(FloatEq(2)));
  ASSERT_OK(table.Update({ids, offsets, Pooling::kMean}, ViewOf(Floats{6}, 1)));
  EXPECT_THAT(AccumulatorsOf(table, ids), Each(FloatEq(4)));
}

TEST_P(EdgeTest, ThePaddingRowNeverChanges) {
  const Table table = Twos("t", 4, /*padding=*/0);
  for (const int64_t copies : {768, 769, 5000}) {
    Ids ids(copies, 0);
    ids.push_back(1);
    const Ids offsets = {0, copies + 1};
    for (const bool by_rows : {false, true}) {
      ASSERT_OK(
          table.Update({.ids = ids, .by_rows = by_rows}, ViewOf(Floats(ids.size() * 4, 1), 4)));
      ASSERT_OK(table.Update(
          {.ids = ids, .offsets = offsets, .pooling = Pooling::kMean, .by_rows = by_rows},
          ViewOf(Floats(4, 1), 4)));
    }
  }
  EXPECT_THAT(WeightsOf(table, {0}), Each(2));
  EXPECT_THAT(AccumulatorsOf(table, {0, 1}), ElementsAre(0, 12));
}

TEST_P(EdgeTest, TwoFeaturesOnOneRowTakeOneStep) {
  const Table table = Twos("t", 4);
  const Ids ids = {3};
  const Floats ones(4, 1);
  const Floats twos(4, 2);
  ASSERT_OK(fleet().Update(std::vector<Feature>(2, {table, {ids}}),
                           std::vector{ViewOf(ones, 4), ViewOf(twos, 4)}));
  EXPECT_THAT(AccumulatorsOf(table, ids), ElementsAre(9));
  EXPECT_THAT(WeightsOf(table, ids), Each(FloatEq(1.9F)));
}

TEST_P(EdgeTest, OutputsComeInTheOrderAskedFor) {
  const Ids ids = {1, 2, 3, 4};
  const Ids offsets = {0, 4};
  const auto table = [&](const char* name, int64_t dim) {
    return Create({name, 10, dim, {}, {}, {}, {}, Initializer::Constant(static_cast<float>(dim))});
  };
  const std::vector<Feature> features = {{table("c", 4), {ids, offsets, Pooling::kSum}},
                                         {table("a", 8), {ids, offsets, Pooling::kMean}},
                                         {table("b", 12), {ids, offsets, Pooling::kSum}}};
  std::vector outputs = {Floats(4), Floats(8), Floats(12)};
  ASSERT_OK(fleet().Lookup(
      features, std::vector{ViewOf(outputs[0], 4), ViewOf(outputs[1], 8), ViewOf(outputs[2], 12)}));
  EXPECT_THAT(outputs, ElementsAre(Each(16), Each(8), Each(48)));
}

TEST_P(EdgeTest, StridedGradientsGiveTheSameBitsAsContiguousCopies) {
  Floats buffer(13);
  std::iota(buffer.begin(), buffer.end(), 0.3F);
  const Ids ids = {1, 2, 3, 4, 1};
  const Ids offsets = {0, 2, 3, 5};
  for (const ConstMatrixView view :
       {ConstMatrixView{&buffer[1], DType::kFloat32, 3, 4},           // Starts one element in.
        ConstMatrixView{buffer.data(), DType::kFloat32, 3, 4, 1, 3},  // Transposed.
        ConstMatrixView{&buffer[12], DType::kFloat32, 3, 4, -4, -1},  // Reversed.
        ConstMatrixView{&buffer[5], DType::kFloat32, 3, 4, 0, 0}}) {  // Broadcast.
    Floats copy;
    for (int i = 0; i < 12; ++i) {
      copy.push_back(static_cast<const float*>(view.Row(i / 4))[i % 4 * view.col_stride]);
    }
    for (const bool by_rows : {false, true}) {
      const Input input{
          .ids = ids, .offsets = offsets, .pooling = Pooling::kSum, .by_rows = by_rows};
      const Table strided = Twos("strided", 4);
      const Table plain = Twos("plain", 4);
      ASSERT_OK(strided.Update(input, view));
      ASSERT_OK(plain.Update(input, ViewOf(copy, 4)));
      EXPECT_EQ(WeightsOf(strided, Iota(10)), WeightsOf(plain, Iota(10)));
      EXPECT_EQ(AccumulatorsOf(strided, Iota(10)), AccumulatorsOf(plain, Iota(10)));
      EXPECT_GT(AccumulatorsOf(strided, {1})[0], 0);
    }
  }
}

TEST_P(EdgeTest, OddDimsInOneRequestAverageOverTheTrueDim) {
  const Ids ids = {4, 5};
  const Ids offsets = {0, 2};
  std::vector<Feature> features;
  std::vector<Floats> values;
  std::vector<ConstMatrixView> gradients;
  values.reserve(6);
  for (const int64_t dim : {1, 3, 7, 130, 1280, 2049}) {
    features.push_back({Twos(absl::StrCat("dim", dim), dim), {ids, offsets, Pooling::kSum}});
    values.emplace_back(dim, 0).back() = 3;  // Only the last column.
    gradients.push_back(ViewOf(values.back(), dim));
  }
  ASSERT_OK(fleet().Update(features, gradients));
  for (const auto& [table, input] : features) {
    const auto dim = static_cast<float>(table.definition().dim);
    EXPECT_THAT(AccumulatorsOf(table, ids), Each(FloatEq(9 / dim)));
    Floats want(table.definition().dim, 4);
    want.back() = 2 * (2 - 0.1F * std::sqrt(dim));
    // A few float32 roundings of values below 8.
    EXPECT_THAT(LookUp(table, input), Pointwise(FloatNear(1e-5F), want));
  }
}

TEST_P(EdgeTest, HalfGradientsAreSummedInFloat32) {
  const Ids ids(12'500, 3);
  const uint16_t hundredth = kernels::Float16::Nearest(0.01F);
  const std::vector<uint16_t> gradient(ids.size(), hundredth);
  for (const bool by_rows : {false, true}) {
    const Table table = Twos(by_rows ? "by_rows" : "pooled", 1);
    ASSERT_OK(table.Update({.ids = ids, .by_rows = by_rows},
                           {gradient.data(), DType::kFloat16, std::ssize(ids), 1}));
    // 0.01 is 0.010002 in float16. A float16 sum would stop at 32.
    EXPECT_NEAR(std::sqrt(AccumulatorsOf(table, {3})[0]), 125.027, 0.01);
  }
}

TEST_P(EdgeTest, StepsTooSmallForFloat16AddUpAndRepeat) {
  const Ids ids = Iota(64);
  const Floats gradient(4096, 0x1p-13F);
  const auto train = [&] {
    const Table table = Create({"t",
                                64,
                                64,
                                Optimizer::Sgd(1),
                                DType::kFloat16,
                                {},
                                {},
                                Initializer::Constant(1),
                                /*seed=*/7});
    for (int step = 0; step < 1024; ++step) EXPECT_OK(table.Update({ids}, ViewOf(gradient, 64)));
    Floats weights = WeightsOf(table, ids);
    EXPECT_OK(fleet().DropTable("t"));
    return weights;
  };
  const Floats weights = train();
  // Each weight's standard deviation is 0.007, so the mean's is 0.0001.
  EXPECT_NEAR(std::accumulate(weights.begin(), weights.end(), 0.0) / 4096, 0.875, 0.001);
  EXPECT_EQ(train(), weights);
}

TEST_P(EdgeTest, MessagesOverGrpcsDefaultLimitSucceed) {
  const Table table = Twos("t", 128);
  const Ids ids(8193, 5);
  const Ids offsets = Iota(8194);
  const Floats output = LookUp(table, {ids, offsets, Pooling::kSum});
  EXPECT_EQ(std::ranges::count(output, 2), 8193 * 128);
  ASSERT_OK(table.Update({ids, offsets, Pooling::kSum}, ViewOf(output, 128)));
  EXPECT_THAT(AccumulatorsOf(table, {5}), ElementsAre(FloatEq(16386.0F * 16386)));
}

TEST_P(EdgeTest, TheLengthOfANameChangesNoResult) {
  const Ids ids = {1, 2, 2};
  const Ids offsets = {0, 1, 3};
  const Floats weights = {1, 2, 3};
  const Input input{ids, offsets, Pooling::kSum, weights};
  for (int length = 1; length <= 16; ++length) {
    const Table table = Twos(std::string(length, 'n'), 1);
    EXPECT_THAT(LookUp(table, input), ElementsAre(2, 10));
    ASSERT_OK(table.Update(input, ViewOf(Floats{3, 1}, 1)));
    EXPECT_THAT(AccumulatorsOf(table, {1, 2}), ElementsAre(9, 25));
  }
}

INSTANTIATE_TEST_SUITE_P(Fleets, EdgeTest, testing::ValuesIn(TypicalArrangements()),
                         NameOfArrangement);

}  // namespace
}  // namespace embedshard
