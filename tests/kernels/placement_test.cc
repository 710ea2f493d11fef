#include "kernels/rules/placement.h"

#include <array>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "gtest/gtest.h"

namespace embedshard::kernels {
namespace {

constexpr std::array kPartCounts = {2, 3, 4, 7, 8, 16, 64};

TEST(PlacementTest, EachIdHasItsOwnRowAndMapsBack) {
  for (const int32_t partitions : {1, 2, 3, 8, 61}) {
    const Placement placement{partitions};
    for (const int64_t first : {int64_t{0}, int64_t{1} << 32, int64_t{1} << 62}) {
      for (int64_t id = first; id < first + 1000; ++id) {
        const int32_t partition = placement.PartitionOf(id);
        ASSERT_TRUE(partition >= 0 && partition < partitions);
        ASSERT_LT(placement.RowOf(id), placement.RowsPerPartition(id + 1));
        ASSERT_EQ(placement.IdOf(partition, placement.RowOf(id)), id);
      }
    }
  }
}

TEST(PlacementTest, APartHasNoMoreRowsThanItNeeds) {
  EXPECT_EQ(Placement{3}.RowsPerPartition(0), 0);
  EXPECT_EQ(Placement{3}.RowsPerPartition(9), 3);
  EXPECT_EQ(Placement{3}.RowsPerPartition(10), 4);
  EXPECT_EQ(Placement{2}.RowsPerPartition(std::numeric_limits<int64_t>::max()), int64_t{1} << 62);
}

TEST(PlacementTest, SequentialIdsSpreadExactlyEvenly) {
  for (const int32_t partitions : kPartCounts) {
    std::vector<int> counts(partitions);
    for (int id = 0; id < 100 * partitions; ++id) ++counts[Placement{partitions}.PartitionOf(id)];
    EXPECT_EQ(counts, std::vector<int>(partitions, 100));
  }
}

TEST(PlacementTest, StridedIdsSpreadAsEvenlyAsRandomOnes) {
  constexpr int kPerPart = 2000;
  for (const int32_t partitions : kPartCounts) {
    for (const int64_t stride : {2, 3, 8, 64, 1000, 1 << 20, partitions, partitions * partitions}) {
      std::vector<int> counts(partitions);
      for (int i = 0; i < kPerPart * partitions; ++i)
        ++counts[Placement{partitions}.PartitionOf(i * stride)];
      // Five standard deviations of a random count.
      for (const int count : counts) {
        ASSERT_NEAR(count, kPerPart, 5 * std::sqrt(kPerPart)) << partitions << " parts, " << stride;
      }
    }
  }
}

TEST(PlacementTest, IdsSortedByFrequencyLoadPartsEvenlyButForTheHottest) {
  for (const int32_t partitions : kPartCounts) {
    std::vector<double> loads(partitions);
    for (int id = 0; id < 200'000; ++id)
      loads[Placement{partitions}.PartitionOf(id)] += 1.0 / (id + 1);
    // Each block gives a partition one id, so the differences telescope to the first id's load, 1.
    for (const double load : loads) EXPECT_NEAR(load, loads[0], 1) << partitions << " parts";
  }
}

TEST(PlacementTest, WholeTablesSpreadOverTheShards) {
  std::vector<int> counts(4);
  for (int t = 0; t < 4000; ++t) ++counts.at(OwnerOfTable("table_" + std::to_string(t), 4));
  for (const int count : counts) EXPECT_NEAR(count, 1000, 5 * std::sqrt(1000));
}

// Stored tables depend on it. These are the first outputs of SplitMix64 from a seed of 0.
TEST(RandomTest, MixIsSplitMix64) {
  EXPECT_EQ(Mix(0), 0xE220A8397B1DCDAFULL);
  EXPECT_EQ(Mix(0x9E3779B97F4A7C15ULL), 0x6E789E6AA1B965F4ULL);
}

}  // namespace
}  // namespace embedshard::kernels
