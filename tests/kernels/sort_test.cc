// A plan must bring each row's ids together, however many there are and wherever they lie.
#include <cstdint>
#include <utility>
#include <vector>

#include "tests/kernels/comparison.h"
#include "tests/kernels/device_batch.h"
#include "tests/kernels/fixture.h"

namespace embedshard::kernels {
namespace {

struct List {
  int64_t rows;
  int64_t bags;
  int64_t bag_length;
  Ids ids;
  int64_t lowest = 0;  // No id is below this.
};

// A row whose ids fall into two runs is counted twice, and a pair that is lost or names the wrong
// bag changes a sum of small integers, which is exact.
void ExpectRowsAreGrouped(Backend& backend, const std::vector<List>& lists) {
  Generator draw(lists[0].bags);
  Scenario scenario;
  for (const List& list : lists) {
    HostFeature feature{
        .table = static_cast<int32_t>(scenario.tables.size()),
        .pooling = Pooling::kSum,
        .ids = draw.DrawIds(list.bags * list.bag_length, list.rows - list.lowest, list.ids),
        .offsets = {0},
        .wide_ids = draw.OneIn(2),
        .states_lengths = !draw.OneIn(4)};
    for (int64_t& id : feature.ids) id += list.lowest;
    for (int64_t bag = 0; bag < list.bags; ++bag) {
      feature.offsets.push_back((bag + 1) * list.bag_length);
      feature.gradient.push_back(static_cast<float>(1 + bag % 7));
    }
    scenario.features.push_back(std::move(feature));
    scenario.tables.push_back({.rows = list.rows,
                               .dim = 1,
                               .values = {std::vector<float>(list.rows)},
                               .optimizer = Optimizer::Sgd(),
                               .step = {.lr = 1}});
  }
  DeviceBatch device(backend, scenario);
  device.Update();
  for (const HostFeature& feature : scenario.features) {
    const List& list = lists[feature.table];
    std::vector<float> want(list.rows);
    uint64_t rows = 0;
    for (int64_t i = 0; i < std::ssize(feature.ids); ++i) {
      rows += want[feature.ids[i]] == 0 ? 1 : 0;
      want[feature.ids[i]] -= feature.gradient[i / list.bag_length];
    }
    EXPECT_EQ(device.RowsUpdated(feature.table), rows) << "table " << feature.table;
    EXPECT_TRUE(SameBits(device.ReadTable(feature.table).weights, want)) << feature.table;
  }
}

TEST_P(BackendTest, ShortListsAreGroupedWhereverTheirIdsCrowd) {
  ExpectRowsAreGrouped(backend(), {{70'000, 4096, 3, Ids::kUniform},
                                   {70'000, 1755, 7, Ids::kUniform, 69'000},
                                   {5000, 129, 1, Ids::kSkewed},
                                   {3, 2000, 5, Ids::kUniform},
                                   {1, 1, 1, Ids::kOneRow}});
}

TEST_P(BackendTest, ListsThatNeedDifferentNumbersOfPassesAreGrouped) {
  ExpectRowsAreGrouped(backend(), {{70'000, 4097, 3, Ids::kUniform},
                                   {2048, 1000, 3, Ids::kSkewed},
                                   {2049, 127, 1, Ids::kUniform},
                                   {1, 700, 3, Ids::kOneRow}});
}

TEST_P(BackendTest, LargeListsAreGrouped) {
  ExpectRowsAreGrouped(backend(), {{1 << 22, 30'001, 45, Ids::kSkewed},
                                   {(1 << 22) + 1, 400'000, 3, Ids::kUniform},
                                   {1000, 100'000, 1, Ids::kUniform},
                                   {90'000, 1000, 101, Ids::kOneRow},
                                   {300, 5, 1, Ids::kUniform}});
}

TEST_P(BackendTest, ALargeListAmongHundredsOfShortOnesIsGrouped) {
  std::vector<List> lists(600, {3000, 11, 2, Ids::kSkewed});
  lists[77] = {100'000, 50'000, 2, Ids::kUniform};
  ExpectRowsAreGrouped(backend(), lists);
}

}  // namespace
}  // namespace embedshard::kernels
