#include <algorithm>
#include <limits>
#include <map>
#include <vector>

#include "tests/kernels/fixture.h"
#include "tests/kernels/scenario.h"

namespace embedshard::kernels {
namespace {

struct IdList {
  std::vector<int64_t> ids;
  bool wide = true;
  MaybeId sought;
};

struct Distinct {
  std::vector<int64_t> unique;
  std::vector<int32_t> frequencies;
  std::vector<int32_t> inverse;
  int32_t sought_place = -1;
};

std::vector<Distinct> Deduplicated(Backend& backend, const std::vector<IdList>& lists) {
  struct Arrays {
    DeviceIndices ids;
    DeviceArray<int64_t> unique;
    DeviceArray<int32_t> frequencies;
    DeviceArray<int32_t> inverse;
    DeviceArray<DistinctCount> count;
  };
  std::vector<Arrays> arrays;
  std::vector<Deduplication> calls;
  for (const IdList& list : lists) {
    const std::vector<int32_t> poison(list.ids.size(), -7);
    arrays.push_back({{backend, list.ids, list.wide},
                      {backend, std::vector<int64_t>(list.ids.size(), -7)},
                      {backend, poison},
                      {backend, poison},
                      {backend, {{-7, -7}}}});
    const Arrays& added = arrays.back();
    calls.push_back({added.ids.view(), added.unique.data(), added.frequencies.data(),
                     added.inverse.data(), list.sought, added.count.data()});
  }
  // The counts are there first. A wait in between must not upset the rest.
  std::vector<DistinctCount> early(lists.size());
  Must(backend.DeduplicateAndWait(calls, [&] {
    for (size_t i = 0; i < lists.size(); ++i) early[i] = arrays[i].count.Read()[0];
    const DeviceArray<int32_t> filled(backend, std::vector<int32_t>(8));
    Must(backend.Run({{FillBytes{filled.data(), 32}}}));
    return backend.Wait();
  }));
  std::vector<Distinct> results;
  for (const Arrays& written : arrays) {
    Distinct result{written.unique.Read(), written.frequencies.Read(), written.inverse.Read()};
    const auto [count, sought_place] = early[results.size()];
    result.sought_place = sought_place;
    EXPECT_TRUE(count >= 0 && count <= std::ssize(result.inverse)) << "the count is " << count;
    result.unique.resize(std::clamp<int64_t>(count, 0, std::ssize(result.inverse)));
    result.frequencies.resize(result.unique.size());
    results.push_back(result);
  }
  return results;
}

void ExpectMatchesAMap(Backend& backend, const std::vector<IdList>& lists) {
  const std::vector<Distinct> got = Deduplicated(backend, lists);
  for (size_t i = 0; i < lists.size() && !testing::Test::HasFailure(); ++i) {
    SCOPED_TRACE(testing::Message() << "list " << i << ": " << lists[i].ids.size() << " ids");
    std::map<int64_t, int32_t> places;
    Distinct want;
    for (const int64_t id : lists[i].ids) {
      const auto [entry, fresh] = places.try_emplace(id, want.unique.size());
      if (fresh) want.unique.push_back(id);
      want.frequencies.resize(want.unique.size());
      ++want.frequencies[entry->second];
      want.inverse.push_back(entry->second);
      if (lists[i].sought.Is(id)) want.sought_place = entry->second;
    }
    EXPECT_EQ(got[i].sought_place, want.sought_place);
    EXPECT_EQ(got[i].unique, want.unique);
    EXPECT_EQ(got[i].frequencies, want.frequencies);
    EXPECT_EQ(got[i].inverse, want.inverse);
  }
}

std::vector<IdList> DrawLists(Generator& draw, const std::vector<int64_t>& counts) {
  std::vector<IdList> lists;
  for (const int64_t count : counts) {
    const int64_t limit =
        draw.Pick(std::array<int64_t, 6>{1, 256, 257, 100'000, 1 << 30, kMaxRows});
    const Ids kind = draw.OneIn(2) ? Ids::kUniform : Ids::kSkewed;
    lists.push_back(
        {draw.DrawIds(count, limit, kind), limit == kMaxRows || draw.OneIn(2), {0, draw.OneIn(2)}});
  }
  return lists;
}

TEST_P(BackendTest, DeduplicateKeepsFirstOccurrencesCountsAndMapsBack) {
  const Distinct got = Deduplicated(backend(), {{{7, 2, 7, 0, 7, 2}, true, {0, true}}})[0];
  EXPECT_EQ(got.unique, (std::vector<int64_t>{7, 2, 0}));
  EXPECT_EQ(got.frequencies, (std::vector<int32_t>{3, 2, 1}));
  EXPECT_EQ(got.inverse, (std::vector<int32_t>{0, 1, 0, 2, 0, 1}));
  EXPECT_EQ(got.sought_place, 2);
}

TEST_P(BackendTest, DeduplicateFindsNoIdsInEmptyLists) {
  ExpectMatchesAMap(backend(), {});
  ExpectMatchesAMap(backend(), {IdList(), IdList()});
}

TEST_P(BackendTest, DeduplicateMatchesAMapOnManyLists) {
  Generator draw(0);
  ExpectMatchesAMap(backend(), DrawLists(draw, {5, 0, 1, 32, 33, 1000, 1025, 0, 4097, 300, 9000}));
}

TEST_P(BackendTest, DeduplicateMatchesAMapOnLargeLists) {
  Generator draw(0);
  for (const int64_t count : {4096, 8192, 12'289, 16'384, 16'385, 70'000, 300'000}) {
    ExpectMatchesAMap(backend(), DrawLists(draw, {count}));
  }
  ExpectMatchesAMap(backend(), DrawLists(draw, {100'000, 3, 20'000, 0, 12'000}));
  ExpectMatchesAMap(backend(), DrawLists(draw, std::vector<int64_t>(300, 200)));
}

TEST_P(BackendTest, DeduplicateTakesAny64BitValue) {
  using Limits = std::numeric_limits<int64_t>;
  Generator draw(0);
  IdList list{.ids = {Limits::min(), -1, 0, Limits::max(), -1}, .sought = {-1, true}};
  for (int i = 0; i < 3000; ++i) {
    list.ids.push_back(draw.Between(-9, 9) * (int64_t{1} << draw.Between(32, 59)) + i % 3);
  }
  ExpectMatchesAMap(backend(), {list, {{-1, 5, -1, -2}, false}});
}

}  // namespace
}  // namespace embedshard::kernels
