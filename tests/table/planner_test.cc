#include "table/planner.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "table/balancer.h"

namespace embedshard {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr int64_t kGiB = int64_t{1} << 30;

// Each row takes 1 KiB.
TableDefinition TableOf(const std::string& name, double gibibytes) {
  return {.name = name,
          .rows = static_cast<int64_t>(gibibytes * (1 << 20)),
          .dim = 256,
          .optimizer = Optimizer::Sgd(0.1F)};
}

std::vector<Room> Rooms(int shards, int64_t gibibytes = 80) {
  return std::vector<Room>(shards, {true, {gibibytes * kGiB, kGiB}, {gibibytes * kGiB, kGiB}});
}

PlacedTable Placed(const TableDefinition& table, std::vector<int32_t> owners, double rate = 0) {
  const auto count = static_cast<int32_t>(owners.size());
  return {table,
          {{count, false}, std::move(owners), "as a test has it"},
          std::vector<Traffic>(count, {rate / count, rate / count}),
          table.rows};
}

std::vector<double> GiBOnEach(std::span<const PlacedTable> tables,
                              std::span<const TableLayout> layouts, int shards) {
  std::vector<double> held(shards);
  for (size_t i = 0; i < tables.size(); ++i) {
    for (const int32_t shard : layouts[i].owners) {
      held.at(shard) +=
          static_cast<double>(tables[i].definition.rows) / (1 << 20) / layouts[i].partitions();
    }
  }
  return held;
}

TEST(PlannerTest, ATableIsCutNoFurtherThanMemoryNeeds) {
  EXPECT_EQ(PlanNewTable(TableOf("t", 60), {}, Rooms(8))->partitions(), 1);
  EXPECT_EQ(PlanNewTable(TableOf("t", 100), {}, Rooms(8))->partitions(), 2);
  EXPECT_EQ(PlanNewTable(TableOf("t", 300), {}, Rooms(8))->partitions(), 5);
}

TEST(PlannerTest, ATableGoesWhereMostIsLeft) {
  const std::vector others = {Placed(TableOf("a", 30), {0}), Placed(TableOf("b", 10), {1}),
                              Placed(TableOf("c", 20), {2})};
  EXPECT_THAT(PlanNewTable(TableOf("t", 40), others, Rooms(3))->owners, ElementsAre(1));
}

TEST(PlannerTest, RoomIsKeptForWhatAKeyedTableWillGrowTo) {
  TableDefinition keyed = TableOf("keyed", 0);
  keyed.keys = {.capacity = 50 << 20};
  PlacedTable empty = Placed(keyed, {0});
  empty.rows = 0;
  EXPECT_THAT(PlanNewTable(TableOf("t", 40), {{empty}}, Rooms(2))->owners, ElementsAre(1));
}

TEST(PlannerTest, ARestoreOnAsManyShardsKeepsTheLayout) {
  const std::vector saved = {Placed(TableOf("a", 30), {2, 2, 0})};
  EXPECT_THAT(PlanRestore(saved, 3, Rooms(3))[0].owners, ElementsAre(2, 2, 0));
}

TEST(PlannerTest, ARestoreOnSmallerShardsCutsWhatNoLongerFits) {
  const std::vector saved = {Placed(TableOf("a", 60), {0}), Placed(TableOf("b", 1), {0})};
  const std::vector<TableLayout> layouts = PlanRestore(saved, 1, Rooms(4, 24));
  EXPECT_EQ(layouts[0].partitions(), 3);
  EXPECT_EQ(layouts[1].partitions(), 1);
  EXPECT_LE(std::ranges::max(GiBOnEach(saved, layouts, 4)), 24);
}

TEST(BalancerTest, ShrinkingPastTheMemoryIsRefusedWithTheSizes) {
  const std::vector tables = {Placed(TableOf("a", 60), {0}), Placed(TableOf("b", 60), {1})};
  const absl::Status status = PlanResize(tables, Rooms(1), /*even_out=*/true).status();
  EXPECT_TRUE(absl::IsResourceExhausted(status));
  EXPECT_THAT(status.message(), HasSubstr("All tables take 120.0 GiB, and 1 shards have 80.0 GiB"));
}

TEST(BalancerTest, OnlyATableOver64MiBIsSplit) {
  const std::vector small = {Placed(TableOf("hot", 1.0 / 16), {0}, 1e6)};
  EXPECT_EQ((*PlanResize(small, Rooms(4), true))[0].partitions(), 1);
  const std::vector large = {Placed(TableOf("hot", 1.0 / 15), {0}, 1e6)};
  EXPECT_EQ((*PlanResize(large, Rooms(4), true))[0].partitions(), 4);
}

TEST(BalancerTest, NothingIsSplitWhereMovingEvensTheLoad) {
  std::vector<PlacedTable> tables;
  for (int i = 0; i < 8; ++i) tables.push_back(Placed(TableOf(absl::StrCat(i), 2), {0}, 1e6));
  const std::vector<TableLayout> layouts = *PlanResize(tables, Rooms(4), true);
  for (const TableLayout& layout : layouts) EXPECT_EQ(layout.partitions(), 1);
  EXPECT_THAT(GiBOnEach(tables, layouts, 4), ElementsAre(4, 4, 4, 4));
}

TEST(BalancerTest, AnyPlanFitsAndIsLeftAloneByTheNext) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const int before = std::uniform_int_distribution(1, 12)(random);
    const int after = std::uniform_int_distribution(2, 12)(random);
    std::vector<PlacedTable> tables;
    for (int i = std::uniform_int_distribution(1, 40)(random); i > 0; --i) {
      const double size = std::uniform_real_distribution(0.001, 3.0)(random);
      const double rate = std::lognormal_distribution(10.0, 2.0)(random);
      tables.push_back(
          Placed(TableOf(absl::StrCat(i), size), {static_cast<int32_t>(random() % before)}, rate));
    }
    const std::vector<TableLayout> layouts = *PlanResize(tables, Rooms(after), true);
    EXPECT_LE(std::ranges::max(GiBOnEach(tables, layouts, after)), 80);
    for (size_t i = 0; i < tables.size(); ++i)
      tables[i] = Placed(tables[i].definition, layouts[i].owners);
    const std::vector<TableLayout> again = *PlanResize(tables, Rooms(after), false);
    for (size_t i = 0; i < tables.size(); ++i) EXPECT_EQ(again[i].owners, layouts[i].owners);
  }
}

}  // namespace
}  // namespace embedshard
