// What the client sends to which shard, without any servers.

#include <vector>

#include "client/routing/split.h"
#include "client/transport/discovery.h"
#include "tests/harness/status_matchers.h"

namespace embedshard::client {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Ids = std::vector<int64_t>;

// The id in a row of a shard, of three.
int64_t Id(int32_t shard, int64_t row) { return kernels::Placement{3}.IdOf(shard, row); }

TableState ThreeShards(Sharding sharding) {
  const TableDefinition definition{
      .name = "t", .rows = 30, .dim = 1, .padding_id = Id(0, 9), .sharding = sharding};
  return {nullptr, definition, 0};
}

Ids Values(IndexView view) {
  Ids values(view.size());
  for (int64_t i = 0; i < view.size(); ++i) values[i] = view[i];
  return values;
}

class SplitTest : public testing::Test {
 public:
  Split Divided(Sharding sharding, const kernels::Feature& feature) {
    const TableState table = ThreeShards(sharding);
    const auto layout = std::make_shared<TableLayout>(TableLayout::Of(table.definition(), 3));
    Split split;
    wire::Work work(pools_);
    EXPECT_OK(Divide(std::array{Divisible{&table, layout, feature, &split}}, work, memory_));
    return split;
  }

 private:
  const std::unique_ptr<kernels::Backend> cpu_ = harness::ValueOf(kernels::OpenBackend("cpu", 1));
  wire::Pools pools_{*cpu_};
  std::vector<kernels::Loan> memory_;
};

TEST_F(SplitTest, UnpooledIdsKeepTheirOrderAndPlacesPaddingIncluded) {
  const Ids ids = {Id(1, 5), Id(0, 9), Id(1, 2)};
  const Split split = Divided(Sharding::kRows, {.ids = ids});
  EXPECT_FALSE(split.partial_sums());
  EXPECT_THAT(Values(split.shares[0].feature.ids), ElementsAre(Id(0, 9)));
  EXPECT_THAT(Values(split.shares[1].feature.ids), ElementsAre(Id(1, 5), Id(1, 2)));
  EXPECT_THAT(Values(split.shares[1].places), ElementsAre(0, 2));
  EXPECT_THAT(Values(split.shares[2].feature.ids), IsEmpty());
}

TEST_F(SplitTest, AShardGetsOnlyItsBagsWithTheirWholeSizesLessPadding) {
  const Ids ids = {Id(0, 1), Id(1, 1), Id(0, 9), Id(0, 2), Id(1, 3)};
  const Ids offsets = {0, 0, 4, 5};
  const Split split =
      Divided(Sharding::kRows, {.pooling = Pooling::kMean, .ids = ids, .offsets = offsets});
  EXPECT_TRUE(split.partial_sums());
  EXPECT_THAT(Values(split.shares[0].feature.ids), ElementsAre(Id(0, 1), Id(0, 2)));
  EXPECT_THAT(Values(split.shares[0].feature.offsets), ElementsAre(0, 2));
  EXPECT_THAT(Values(split.shares[0].places), ElementsAre(1));
  EXPECT_THAT(std::span(split.shares[0].feature.mean_counts, split.shares[0].rows()),
              ElementsAre(3));
  EXPECT_THAT(Values(split.shares[1].feature.offsets), ElementsAre(0, 1, 2));
  EXPECT_THAT(Values(split.shares[1].places), ElementsAre(1, 2));
  EXPECT_THAT(std::span(split.shares[1].feature.mean_counts, split.shares[1].rows()),
              ElementsAre(3, 1));
  EXPECT_EQ(split.shares[2].rows(), 0);
}

TEST_F(SplitTest, AWholeTableSendsEverythingToItsOwner) {
  const Ids ids = {3, 4, 5};
  const std::vector<float> weights = {1, 2, 3};
  const Ids offsets = {0, 0, 3};
  const Split split = Divided(
      Sharding::kTable,
      {.pooling = Pooling::kSum, .ids = ids, .offsets = offsets, .id_weights = weights.data()});
  EXPECT_THAT(split.layout->owners, ElementsAre(kernels::OwnerOfTable("t", 3)));
  ASSERT_EQ(split.shares.size(), 1);
  EXPECT_FALSE(split.partial_sums());
  EXPECT_EQ(Values(split.shares[0].feature.ids), ids);
  EXPECT_EQ(split.shares[0].feature.id_weights, weights.data());
  EXPECT_THAT(Values(split.shares[0].feature.offsets), ElementsAre(0, 0, 3));
}

TEST(CheckFleetTest, WantsEachShardOfOneFleetExactlyOnce) {
  const ShardStatus first{"a:1", ShardInfo{0, 2}};
  const ShardStatus second{"b:1", ShardInfo{1, 2}};
  const auto check = [](const std::vector<ShardStatus>& shards) { return CheckFleet(shards); };
  EXPECT_OK(check({second, first}));
  EXPECT_FAILS(check({second}), kInvalidArgument, "shard 0 is missing");
  EXPECT_FAILS(check({first, {"c:1", ShardInfo{0, 2}}}), kInvalidArgument, "twice: a:1 and c:1");
  EXPECT_FAILS(check({first, {"c:1", ShardInfo{1, 3}}}), kInvalidArgument, "c:1 is shard 1 of 3");
  EXPECT_FAILS(check({first, {"b:1", absl::UnavailableError("down")}}), kUnavailable, "down");
}

}  // namespace
}  // namespace embedshard::client
