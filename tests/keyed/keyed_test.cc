// What keyed tables promise, in cases small enough to check by hand.
#include <algorithm>
#include <cstdint>
#include <future>
#include <limits>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "embedshard/client/writer.h"
#include "kernels/rules/directory.h"
#include "table/layout.h"
#include "tests/end_to_end/fixture.h"

namespace embedshard {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();
constexpr int64_t kMost = std::numeric_limits<int64_t>::max();

// Each row is one number, which starts at 100 and falls by its gradient.
TableDefinition Counting(Keys keys) {
  return {.name = "t",
          .dim = 1,
          .optimizer = Optimizer::Sgd(1),
          .init = Initializer::Constant(100),
          .keys = keys};
}

// Every element of the gradient is 1.
absl::Status Train(const Table& table, const Ids& ids) {
  const Floats ones(ids.size() * table.definition().dim, 1);
  return table.Update({.ids = ids}, ViewOf(ones, table.definition().dim));
}

Ids IdsOf(const Table& table) { return ValueOf(table.Ids()); }

std::vector<SavedFeature> Forward(const Fleet& fleet, const Table& table, const Ids& ids) {
  Floats output(ids.size());
  std::vector<SavedFeature> saved;
  EXPECT_OK(fleet.Lookup({{Feature{table, {.ids = ids}}}}, {{ViewOf(output, 1)}}, &saved));
  return saved;
}

using KeyedTest = FleetTest;

TEST_P(KeyedTest, EveryValueIsAnIdWithARowOfItsOwn) {
  const Table table = Create(Counting({.capacity = 100}));
  const Ids ids = {kLeast, kLeast + 1, -(1LL << 32),    -2,        -1,
                   0,      1,          (1LL << 32) - 1, 1LL << 32, kMost};
  const Floats gradients = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10};
  ASSERT_OK(table.Update({.ids = ids}, ViewOf(gradients, 1)));
  EXPECT_THAT(LookUp(table, {.ids = ids}), ElementsAre(99, 98, 97, 96, 95, 94, 93, 92, 91, 90));
  EXPECT_EQ(IdsOf(table), ids);
  const std::vector<int32_t> narrow = {-1, -2, 2};
  EXPECT_THAT(LookUp(table, {.ids = narrow}), ElementsAre(95, 96, 100));
}

TEST_P(KeyedTest, UnknownIdsReadAsAnIndexedTableWouldAndGetNoRows) {
  TableDefinition definition{.name = "t", .rows = 3000, .dim = 5, .seed = 7};
  const Ids ids = Iota(3000);
  const Floats initial = WeightsOf(Create(definition), ids);
  ASSERT_OK(fleet().DropTable("t"));

  definition.rows = 0;
  definition.keys = {.capacity = 10};
  const Table table = Create(definition);
  EXPECT_EQ(LookUp(table, {.ids = ids}), initial);
  EXPECT_EQ(WeightsOf(table, ids), initial);
  EXPECT_THAT(IdsOf(table), IsEmpty());
}

TEST_P(KeyedTest, AnIdIsSeenOnceAnUpdateAndNeverByALookup) {
  const Table table = Create(Counting({.capacity = 100, .admit_after = 3}));
  ASSERT_OK(Train(table, {5, 5, 5, 6}));
  ASSERT_OK(Train(table, {5}));
  EXPECT_THAT(LookUp(table, {.ids = Ids{5, 6}}), ElementsAre(100, 100));
  EXPECT_THAT(IdsOf(table), IsEmpty());
  ASSERT_OK(Train(table, {5, 5, 6}));
  EXPECT_THAT(IdsOf(table), ElementsAre(5));
  EXPECT_THAT(WeightsOf(table, {5, 6}), ElementsAre(98, 100));
}

TEST_P(KeyedTest, AFullTableRefusesAnUpdateForEveryTableAndShard) {
  const Table table = Create(Counting({.capacity = 300}));
  const Table other = Create({.name = "other", .rows = 9, .dim = 1});
  const Floats before = WeightsOf(other, Iota(9));
  ASSERT_OK(Train(table, Iota(300)));

  // Only one shard gets new ids, and all get ids that they have.
  const TableLayout layout = TableLayout::Of(table.definition(), GetParam().shards);
  Ids ids = Iota(300);
  for (int64_t id = -1; ids.size() < 500; --id) {
    if (layout.ShardOf(id) == layout.owners[0]) ids.push_back(id);
  }
  const Ids few = Iota(9);
  const Floats ones(ids.size(), 1);
  const std::vector<Feature> features = {{other, {.ids = few}}, {table, {.ids = ids}}};
  const absl::Status refusal =
      fleet().Update(features, {{ViewOf(ones, 1).Rows(0, 9), ViewOf(ones, 1)}});
  EXPECT_FAILS(refusal, kResourceExhausted, "it is full");
  EXPECT_FALSE(MayHaveBeenApplied(refusal));
  EXPECT_EQ(IdsOf(table), Iota(300));
  EXPECT_EQ(WeightsOf(other, few), before);

  ASSERT_OK(Train(table, Iota(300)));
  EXPECT_THAT(WeightsOf(table, Iota(300)), Each(98));
}

TEST_P(KeyedTest, RowsExpireOnShardsThatAnUpdateHasNoIdsFor) {
  const Table table = Create(Counting({.capacity = 100, .time_to_live = 2}));
  ASSERT_OK(Train(table, Iota(30)));
  ASSERT_OK(Train(table, {1}));
  EXPECT_THAT(LookUp(table, {.ids = Iota(30)}), Each(testing::Lt(100)));
  ASSERT_OK(Train(table, {2}));
  EXPECT_THAT(IdsOf(table), ElementsAre(1, 2));
  EXPECT_THAT(WeightsOf(table, {0, 1, 2}), ElementsAre(100, 98, 98));
}

TEST_P(KeyedTest, PaddingIsLeftOutOfBagsAndGetsNoRow) {
  TableDefinition definition = Counting({.capacity = 100});
  definition.padding_id = -1;
  const Table table = Create(definition);
  const Ids ids = {-1, 4, 8, -1, -1};
  const Ids offsets = {0, 4, 5};
  for (const bool by_rows : {false, true}) {
    const Input input{
        .ids = ids, .offsets = offsets, .pooling = Pooling::kMean, .by_rows = by_rows};
    ASSERT_OK(table.Update(input, ViewOf(Floats{2, 2}, 1)));
    EXPECT_THAT(LookUp(table, input), ElementsAre(by_rows ? 98 : 99, 0));
  }
  ASSERT_OK(Train(table, {-1}));
  EXPECT_THAT(LookUp(table, {.ids = Ids{-1}}), ElementsAre(100));
  EXPECT_THAT(IdsOf(table), ElementsAre(4, 8));
}

TEST_P(KeyedTest, ASynchronousStepIsOneSightingWithTheSumOfAllRanks) {
  const Table table = Create(Counting({.capacity = 100, .admit_after = 2}));
  const uint64_t id = NewWriterId();
  const auto run = [&](int rank) {
    const Fleet own = servers().Connect();
    const Table handle = ValueOf(own.OpenTable("t"));
    const Writer writer =
        ValueOf(Writer::Open(own, {.id = id, .rank = rank, .world_size = 2, .tables = {handle}}));
    const Floats gradient = {rank == 0 ? 1.0F : 2.0F, 6};
    const std::vector gradients = {ViewOf(gradient, 1)};
    const StepOptions sum{.reduction = Reduction::kSum};
    ASSERT_OK(writer.Step(Forward(own, handle, {kLeast, rank}), gradients, sum));
    const StepResult staged =
        ValueOf(writer.Stage(Forward(own, handle, {kLeast, 7}), gradients, sum));
    EXPECT_EQ(staged.squared_norms.at("t"), 3 * 3 + 12 * 12);
    ASSERT_OK(writer.Commit());
  };
  std::future<void> other = std::async(std::launch::async, run, 1);
  run(0);
  other.get();
  EXPECT_THAT(IdsOf(table), ElementsAre(kLeast));
  EXPECT_THAT(WeightsOf(table, {kLeast, 7}), ElementsAre(97, 100));
}

TEST_P(KeyedTest, IdsOfAnyPatternSpreadEvenly) {
  // Each shard takes only six standard deviations more than its share, or the update is refused.
  for (const int64_t stride : {1LL, 3LL, -6LL, 1LL << 32, 3LL << 46}) {
    const Table table = Create(Counting({.capacity = 30'000}));
    Ids ids = Iota(30'000);
    for (int64_t& id : ids) id *= stride;
    EXPECT_OK(Train(table, ids)) << "stride " << stride;
    std::ranges::sort(ids);
    EXPECT_TRUE(IdsOf(table) == ids) << "stride " << stride;
    ASSERT_OK(fleet().DropTable("t"));
  }
}

TEST_P(KeyedTest, MemoryFollowsTheRowsInUse) {
  const Table table = Create({.name = "t", .dim = 8, .keys = Keys{.capacity = 500'000'000}});
  EXPECT_LT(ValueOf(fleet().ListTables())[0].memory_bytes, 10'000);
  ASSERT_OK(Train(table, Iota(20'000)));
  const TableStatus status = ValueOf(fleet().ListTables())[0];
  EXPECT_EQ(status.rows, 20'000);
  // Room for as many new ids again.
  EXPECT_LE(status.memory_bytes, 2 * 20'000 * (BytesPerRow(table.definition()) + 32));
}

TEST_P(KeyedTest, ABudgetPutsRowsInHostMemoryOnlyOnAGpu) {
  TableDefinition definition = Counting({.capacity = 5000});
  definition.gpu_budget_bytes = 1000;
  const Table table = Create(definition);
  for (const int64_t count : {4000, 10, 2000, 10}) ASSERT_OK(Train(table, Iota(count)));
  EXPECT_THAT(LookUp(table, {.ids = Ids{0, 10, 2000, 4000}}), ElementsAre(96, 98, 99, 100));
  EXPECT_EQ(ValueOf(fleet().ListTables())[0].host_memory_bytes > 0, GetParam().cuda);
  if (!GetParam().cuda) return;
  const std::string hits = R"(embedshard_cache_lookups_total{table="t",result="hit"})";
  EXPECT_GT(servers().Metric(hits), 0);
}

INSTANTIATE_TEST_SUITE_P(All, KeyedTest, testing::ValuesIn(TypicalArrangements()),
                         NameOfArrangement);

// Each shard fills and evicts by itself, so these keep the table on one.
using FullTableTest = FleetTest;

TEST_P(FullTableTest, TheRowThatWasUpdatedLongestAgoGoes) {
  const Table table = Create(Counting({.capacity = 3, .when_full = WhenFull::kEvictLeastRecent}));
  for (const int64_t id : {1, 2, 2, 2, 3, 1}) ASSERT_OK(Train(table, {id}));
  EXPECT_THAT(LookUp(table, {.ids = Ids{2}}), ElementsAre(97));
  ASSERT_OK(Train(table, {4}));
  EXPECT_THAT(IdsOf(table), ElementsAre(1, 3, 4));
}

TEST_P(FullTableTest, TheRowThatFewestUpdatesNamedGoesButNotTheNewcomer) {
  const Table table = Create(Counting({.capacity = 3, .when_full = WhenFull::kEvictLeastFrequent}));
  for (const int64_t id : {1, 1, 1, 2, 2, 2, 3}) ASSERT_OK(Train(table, {id}));
  ASSERT_OK(Train(table, {3, 3, 3, 3}));
  ASSERT_OK(Train(table, {4}));
  EXPECT_THAT(IdsOf(table), ElementsAre(1, 2, 4));
}

TEST_P(FullTableTest, EvictionKeepsItsOrderOnceStepsOutgrowOneDigitOfTheSelection) {
  const Table table = Create(Counting({.capacity = 20, .when_full = WhenFull::kEvictLeastRecent}));
  const Ids ids = Iota(kernels::CountRanks::kBuckets + 30);
  for (const int64_t id : ids) ASSERT_OK(Train(table, {id}));
  EXPECT_EQ(IdsOf(table), Ids(ids.end() - 20, ids.end()));
}

TEST_P(FullTableTest, AReusedSlotStartsWithFreshWeightsAndState) {
  const Table table =
      Create({.name = "t",
              .dim = 6,
              .optimizer = Optimizer::RowwiseAdagrad(),
              .keys = Keys{.capacity = 1, .when_full = WhenFull::kEvictLeastRecent}});
  ASSERT_OK(Train(table, {0}));
  const Floats after_one_step = WeightsOf(table, {0});
  for (const int64_t id : {0, 1, 1, 2, 3, 3, 4, 5, 0}) ASSERT_OK(Train(table, {id}));
  EXPECT_EQ(WeightsOf(table, {0}), after_one_step);
  EXPECT_THAT(AccumulatorsOf(table, {0, 3, 5}), ElementsAre(1, 0, 0));
}

TEST_P(FullTableTest, AnOldLookupUpdatesItsOwnIdsAfterTheirSlotsHaveGoneToOthers) {
  constexpr int64_t kCount = 10'000;  // Enough for the shard to sort them ahead of the update.
  const Table table = Create(Counting({.capacity = 2 * kCount, .time_to_live = 2}));
  const Ids old = Iota(kCount);
  Ids others = old;
  for (int64_t& id : others) id += kCount;
  ASSERT_OK(Train(table, old));
  const std::vector<SavedFeature> saved = Forward(fleet(), table, old);
  for (const Ids& ids : {Ids{kCount}, Ids{kCount}, others}) ASSERT_OK(Train(table, ids));
  ASSERT_TRUE(IdsOf(table) == others);
  const Floats before = WeightsOf(table, others);

  const Floats tens(kCount, 10);
  ASSERT_OK(fleet().Update(saved, {{ViewOf(tens, 1)}}));
  EXPECT_THAT(WeightsOf(table, old), Each(90));
  EXPECT_TRUE(WeightsOf(table, others) == before);
}

TEST_P(FullTableTest, AStagedUpdateHoldsItsRoomUntilItIsDecided) {
  const Table table = Create(Counting({.capacity = 4}));
  const Fleet own = servers().Connect();
  const Table handle = ValueOf(own.OpenTable("t"));
  const Writer writer = ValueOf(Writer::Open(own, {.id = NewWriterId(), .tables = {handle}}));
  const Floats ones(3, 1);
  const std::vector gradients = {ViewOf(ones, 1)};

  ASSERT_OK(writer.Stage(Forward(own, handle, {1, 2, 3}), gradients));
  EXPECT_FAILS(Train(table, {8, 9}), kResourceExhausted, "it is full");
  ASSERT_OK(writer.Skip());
  ASSERT_OK(writer.Stage(Forward(own, handle, {4, 5, 6}), gradients));
  ASSERT_OK(writer.Commit());
  ASSERT_OK(Train(table, {9}));
  EXPECT_FAILS(writer.Step(Forward(own, handle, {4, 5, 7}), gradients), kResourceExhausted, "full");
  EXPECT_FAILS(table.Write(Ids{4, 5, 7}, {.weights = gradients[0]}), kResourceExhausted, "full");
  ASSERT_OK(writer.Step(Forward(own, handle, {4, 5, 9}), gradients));
  EXPECT_THAT(WeightsOf(table, {1, 4, 6, 7, 9}), ElementsAre(100, 98, 99, 100, 98));
}

TEST_P(FullTableTest, MetricsCountRowsAdmissionsEvictionsAndHits) {
  const Table table = Create(
      Counting({.capacity = 3, .when_full = WhenFull::kEvictLeastRecent, .time_to_live = 2}));
  for (const Ids& ids : {Ids{1, 2}, Ids{3, 4, 5}, Ids{5}, Ids{5}}) ASSERT_OK(Train(table, ids));
  LookUp(table, {.ids = Ids{5, 5, 6, 7}});
  const auto metric = [&](const char* name, const char* labels = "") {
    return servers().Metric(absl::StrCat("embedshard_", name, "{table=\"t\"", labels, "}"));
  };
  EXPECT_EQ(metric("table_rows"), 1);
  EXPECT_EQ(metric("table_capacity_rows"), 3);
  EXPECT_EQ(metric("rows_admitted_total"), 5);
  EXPECT_EQ(metric("rows_evicted_total", ",reason=\"capacity\""), 2);
  EXPECT_EQ(metric("rows_evicted_total", ",reason=\"expired\""), 2);
  EXPECT_EQ(metric("key_lookups_total", ",result=\"hit\""), 1);
  EXPECT_EQ(metric("key_lookups_total", ",result=\"miss\""), 2);
}

INSTANTIATE_TEST_SUITE_P(All, FullTableTest,
                         testing::Values(Arrangement{false, 1}, Arrangement{true, 1},
                                         Arrangement{false, 2, Sharding::kTable},
                                         Arrangement{true, 2, Sharding::kTable}),
                         NameOfArrangement);

}  // namespace
}  // namespace embedshard
