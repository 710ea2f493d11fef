// What the ranks of a healthy job compute, on each device and each way of spreading a table.

#include <cmath>
#include <numeric>
#include <random>

#include "tests/end_to_end/trainers.h"

namespace embedshard {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatEq;
using testing::FloatNear;
using testing::Pair;
using testing::Pointwise;

class WriterTest : public FleetTest {
 protected:
  // Ten rows of 2s, with row-wise Adagrad at a rate of 0.1.
  Table Twos(const std::string& name = "t") const {
    return Create({.name = name,
                   .rows = 10,
                   .dim = 2,
                   .optimizer = Optimizer::RowwiseAdagrad(0.1F),
                   .init = Initializer::Constant(2)});
  }

  // On every shard, for each table in the order of their names.
  void ExpectSteps(const std::vector<int64_t>& steps) const {
    const std::vector<TableStatus> tables = ValueOf(fleet().ListTables());
    ASSERT_EQ(tables.size(), steps.size());
    for (size_t i = 0; i < steps.size(); ++i) EXPECT_THAT(tables[i].steps, Each(steps[i]));
  }
};

// Random bags on a table of 50 rows of dim 5, where id 7 is padding.
struct Bags {
  explicit Bags(uint32_t seed) {
    std::mt19937 random(seed);
    for (int bag = 0; bag < 20; ++bag) {
      for (auto n = random() % 6; n > 0; --n) ids.push_back(static_cast<int64_t>(random() % 50));
      offsets.push_back(std::ssize(ids));
      for (int c = 0; c < 5; ++c) gradient.push_back(std::normal_distribution<float>()(random));
    }
  }
  void AddTo(Backward& part, const Fleet& fleet, const std::string& table, bool by_rows) const {
    part.Add(fleet, table, {ids, offsets, Pooling::kMean, {}, false, by_rows}, gradient);
  }

  Ids ids;
  Ids offsets = {0};
  Floats gradient;
};

TEST_P(WriterTest, TwoTrainersAreAveragedOrSummedAndSeenByTheNextLookup) {
  const Table table = Twos();
  Together(Launch(servers(), {.world_size = 2}), [](const Trainer& me) {
    EXPECT_FALSE(ValueOf(me.Step(me.Uniform({me.rank}, 0.5))).skipped);
    EXPECT_THAT(LookUp(ValueOf(me.fleet.OpenTable("t")), {Ids{0, 1}}), Each(FloatEq(1.9F)));
    EXPECT_OK(me.Step(me.Uniform({2 + me.rank}, 0.5), {.reduction = Reduction::kSum}));
    EXPECT_OK(me.Step(me.Uniform({4}, 0.5), {.lr = {{"t", 1}}, .gradient_scale = {{"t", 6}}}));
  });
  EXPECT_THAT(AccumulatorsOf(table, Iota(6)), ElementsAre(0.0625, 0.0625, 0.25, 0.25, 9, 0));
  EXPECT_THAT(WeightsOf(table, {4}), Each(FloatEq(1)));
  ExpectSteps({3});
}

TEST_P(WriterTest, RanksMayBeEmptyOrOnDifferentTables) {
  const Table t = Twos("t");
  const Table u = Twos("u");
  Twos("unused");
  Together(Launch(servers(), {.world_size = 2}, {"t", "u", "unused"}), [](const Trainer& me) {
    // A rank has no say in the rate of a table on which it has no feature.
    const StepOptions options{.lr = {{"t", me.rank == 0 ? 1 : 5}}};
    EXPECT_OK(me.Step(me.rank == 0 ? me.Uniform({0}, 2) : Backward(), options));
    EXPECT_OK(me.Step(me.Uniform({1}, 4, me.rank == 0 ? "t" : "u"), options));
    EXPECT_OK(me.Step(Backward()));
    EXPECT_OK(me.Step(me.Uniform({}, 0)));
  });
  EXPECT_THAT(AccumulatorsOf(t, {0, 1}), ElementsAre(1, 4));
  EXPECT_THAT(WeightsOf(t, {0, 1}), Each(FloatEq(1)));
  EXPECT_THAT(AccumulatorsOf(u, {0, 1}), ElementsAre(0, 4));
  ExpectSteps({3, 1, 0});
}

TEST_P(WriterTest, RanksEqualOneTrainerOnTheJoinedBatchAndGiveTheSameBitsInAnyOrder) {
  const TableDefinition definition{
      .name = "t", .rows = 50, .dim = 5, .optimizer = Optimizer::Adam(0.1F), .padding_id = 7};
  const auto train = [&](const std::vector<int>& arrival) {
    const Table table = Create(definition);
    const std::vector<Trainer> job = Launch(servers(), {.world_size = 3});
    for (int step = 0; step < 3; ++step) {
      std::vector<std::future<void>> running;
      for (const int rank : arrival) {
        AwaitParts(servers(), GetParam().shards * static_cast<int>(running.size()));
        running.push_back(InBackground([&, rank] {
          Backward part;
          Bags(3 * step + rank).AddTo(part, job[rank].fleet, "t", /*by_rows=*/rank == 1);
          EXPECT_OK(job[rank].Step(part, {.reduction = Reduction::kSum}));
        }));
      }
      for (std::future<void>& rank : running) rank.get();
    }
    Floats weights = WeightsOf(table, Iota(50));
    EXPECT_OK(fleet().DropTable("t"));
    return weights;
  };
  const Floats weights = train({0, 1, 2});
  EXPECT_EQ(train({2, 0, 1}), weights);

  const Table table = Create(definition);
  for (int step = 0; step < 3; ++step) {
    Backward joined;
    for (int rank = 0; rank < 3; ++rank) Bags(3 * step + rank).AddTo(joined, fleet(), "t", false);
    ASSERT_OK(fleet().Update(joined.features, joined.gradients()));
  }
  // Only the order of float32 sums differs, and a step moves a weight by about 0.1.
  EXPECT_THAT(weights, Pointwise(FloatNear(1e-4), WeightsOf(table, Iota(50))));
}

TEST_P(WriterTest, TheStagedNormIsThatOfTheUpdateThatCommitApplies) {
  // From zero, at a rate of 1, the weights are minus the gradient.
  const Table table = Create({.name = "t",
                              .rows = 50,
                              .dim = 5,
                              .optimizer = Optimizer::Sgd(1),
                              .padding_id = 7,
                              .init = Initializer::Constant(0)});
  std::vector<double> norms(3);
  Together(Launch(servers(), {.world_size = 3}), [&](const Trainer& me) {
    Backward part;
    Bags(me.rank).AddTo(part, me.fleet, "t", /*by_rows=*/me.rank == 1);
    norms[me.rank] = ValueOf(me.Stage(part, {.gradient_scale = {{"t", 8}}})).squared_norms.at("t");
    EXPECT_TRUE(me.writer.staged());
    EXPECT_THAT(WeightsOf(table, Iota(50)), Each(0));
    EXPECT_OK(me.writer.Commit({.gradient_scale = {{"t", 0.5}}}));
    EXPECT_FALSE(me.writer.staged());
  });
  const Floats weights = WeightsOf(table, Iota(50));
  const double applied = std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0);
  EXPECT_THAT(norms, Each(norms[0]));
  EXPECT_GT(applied, 1);
  EXPECT_NEAR(norms[0] / 4, applied, applied * 1e-5);  // A few float32 roundings.
  ExpectSteps({1});
}

TEST_P(WriterTest, ASkipAnOverflowOrBadInputOnOneRankChangesNoRow) {
  const Table table = Twos();
  Together(Launch(servers(), {.world_size = 2}), [](const Trainer& me) {
    const Backward good = me.Uniform(Iota(10), 1);
    const Backward mine = me.rank == 0 ? good : me.Uniform({3}, INFINITY);
    EXPECT_TRUE(ValueOf(me.Step(mine, {.skip_non_finite = true})).skipped);
    EXPECT_TRUE(ValueOf(me.Stage(mine, {.skip_non_finite = true})).skipped);
    EXPECT_FALSE(me.writer.staged());

    const absl::Status bad = me.Step(mine).status();
    EXPECT_FALSE(MayHaveBeenApplied(bad));
    if (me.rank == 0) {
      EXPECT_FAILS(bad, kAborted, "rank 1 failed the step: table 't': feature 0: gradient");
      EXPECT_OK(me.Stage(good));
      EXPECT_TRUE(ValueOf(me.writer.Commit()).skipped);
      EXPECT_OK(me.Stage(good));
      EXPECT_FAILS(me.writer.Commit(), kAborted, "rank 1 failed the step: out of memory");
    } else {
      EXPECT_FAILS(bad, kInvalidArgument, "table 't': feature 0: gradient");
      EXPECT_OK(me.Stage(good));
      EXPECT_OK(me.writer.Skip());
      EXPECT_OK(me.Stage(good));
      EXPECT_OK(me.writer.Fail("out of memory"));
    }
    EXPECT_OK(me.Step(me.Uniform({0}, 3)));
  });
  EXPECT_THAT(AccumulatorsOf(table, Iota(10)), ElementsAre(9, 0, 0, 0, 0, 0, 0, 0, 0, 0));
  ExpectSteps({1});
}

TEST_P(WriterTest, RanksThatDisagreeAreRefusedAndMayGoOn) {
  const Table table = Twos();
  Together(Launch(servers(), {.world_size = 2}), [](const Trainer& me) {
    const Backward part = me.Uniform({0}, 3);
    const std::map<std::string, float> own = {{"t", 1 + me.rank}};
    EXPECT_FAILS(me.Step(part, {.lr = own}), kInvalidArgument,
                 "table 't': lr is 1 on rank 0 but 2 on rank 1");
    EXPECT_FAILS(me.Step(part, {.gradient_scale = own}), kInvalidArgument, "gradient_scale is 1");
    EXPECT_FAILS(me.Step(part, {.reduction = me.rank == 0 ? Reduction::kSum : Reduction::kMean}),
                 kInvalidArgument, "the reduction");
    EXPECT_FAILS(me.rank == 0 ? me.Step(part) : me.Stage(part), kInvalidArgument, "to stage");
    EXPECT_OK(me.Stage(part));
    EXPECT_FAILS(me.writer.Commit({.gradient_scale = own}), kInvalidArgument, "to commit with");
    EXPECT_FAILS(me.writer.Commit(), kInvalidArgument, "no update is staged");
    EXPECT_FAILS(me.Step(part, {.lr = {{"typo", 1}}}), kInvalidArgument, "table 'typo'");
    EXPECT_OK(me.Step(part));
  });
  EXPECT_THAT(AccumulatorsOf(table, {0}), ElementsAre(9));
  ExpectSteps({1});
}

TEST_P(WriterTest, ARankWithNoMoreBatchesGoesAlongWithTheOthers) {
  const Table table = Twos();
  Together(Launch(servers(), {.world_size = 3}), [](const Trainer& me) {
    if (me.rank == 0) {
      EXPECT_OK(me.Step(me.Uniform({0}, 6), {.lr = {{"t", 1}}}));
      EXPECT_OK(me.Step(me.Uniform({1}, 6), {.reduction = Reduction::kMeanOfActive}));
      EXPECT_THAT(ValueOf(me.Stage(me.Uniform({2}, 6))).squared_norms,
                  ElementsAre(Pair("t", testing::DoubleNear(8, 1e-5))));
      EXPECT_OK(me.writer.Commit({.gradient_scale = {{"t", 2}}}));
    } else {
      EXPECT_OK(me.writer.Leave());
    }
  });
  EXPECT_THAT(AccumulatorsOf(table, Iota(3)), Pointwise(FloatEq(), Floats{4, 36, 16}));
  ExpectSteps({3});
}

TEST_P(WriterTest, AsynchronousUpdatesApplyAsTheyComeAndAreNotAveraged) {
  const Table table = Twos();
  const std::vector<Trainer> job = Launch(servers(), {.world_size = 2, .synchronous = false});
  for (const int rank : {1, 1, 1, 0}) ASSERT_OK(job[rank].Step(job[rank].Uniform({0}, 2)));
  EXPECT_THAT(AccumulatorsOf(table, {0}), ElementsAre(16));

  Together(Launch(servers(), {.world_size = 3, .synchronous = false, .max_staleness = 1}),
           [&](const Trainer& me) {
             for (int step = 1; step <= 10; ++step) {
               EXPECT_OK(me.Step(me.Uniform({1 + me.rank}, 1)));
               EXPECT_THAT(AccumulatorsOf(table, {1, 2, 3}), Each(testing::Ge(step - 1)));
             }
           });
  ExpectSteps({34});
}

INSTANTIATE_TEST_SUITE_P(Fleets, WriterTest, testing::ValuesIn(TypicalArrangements()),
                         NameOfArrangement);

}  // namespace
}  // namespace embedshard
