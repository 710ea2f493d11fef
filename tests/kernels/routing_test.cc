#include <algorithm>
#include <array>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

#include "tests/kernels/device_arrays.h"
#include "tests/kernels/fixture.h"

namespace embedshard::kernels {
namespace {

using Longs = std::vector<int64_t>;
using Ints = std::vector<int32_t>;

constexpr int32_t kUnwritten = -7;

struct List {
  Longs ids;
  Longs offsets;
  int64_t padding_id = kNoPadding;
  int32_t parts = 1;
};

// The outputs of a Partitioning. Each id's weight is its position.
struct Parts {
  bool operator==(const Parts&) const = default;

  Ints id_starts;
  Ints bag_starts;
  Longs ids;
  std::vector<float> weights;
  Ints places;
  Ints bag_sizes;
  Ints offsets;
};

Parts PartitionPlainly(const List& list) {
  const bool bags = !list.offsets.empty();
  Longs offsets = list.offsets;
  for (int64_t i = 0; !bags && i <= std::ssize(list.ids); ++i) offsets.push_back(i);
  Parts parts{.id_starts = {0}, .bag_starts = {0}};
  for (int32_t part = 0; part < list.parts; ++part) {
    if (bags) parts.offsets.push_back(0);
    for (int32_t bag = 0; bag + 1 < std::ssize(offsets); ++bag) {
      const size_t before = parts.ids.size();
      int32_t size = 0;
      for (int64_t i = offsets[bag]; i < offsets[bag + 1]; ++i) {
        if (bags && list.ids[i] == list.padding_id) continue;
        ++size;
        if (Placement{list.parts}.PartitionOf(list.ids[i]) != part) continue;
        parts.ids.push_back(list.ids[i]);
        parts.weights.push_back(static_cast<float>(i));
      }
      if (parts.ids.size() == before) continue;
      parts.places.push_back(bag);
      if (!bags) continue;
      parts.bag_sizes.push_back(size);
      parts.offsets.push_back(static_cast<int32_t>(parts.ids.size()) - parts.id_starts.back());
    }
    parts.id_starts.push_back(static_cast<int32_t>(parts.ids.size()));
    parts.bag_starts.push_back(static_cast<int32_t>(parts.places.size()));
  }
  return parts;
}

class DeviceList {
 public:
  DeviceList(Backend& backend, const List& list, bool wide)
      : ids_(backend, list.ids, true), offsets_(backend, list.offsets, wide) {
    std::vector<float> positions(list.ids.size());
    std::iota(positions.begin(), positions.end(), 0.0F);
    weights_ = {backend, positions};
    view = {.ids = ids_.view(),
            .offsets = offsets_.view(),
            .id_weights = weights_.data(),
            .padding = {list.padding_id, list.padding_id != kNoPadding},
            .placement = {list.parts}};
    const int64_t bags = list.offsets.empty() ? 0 : view.most_bags();
    view.id_starts = Make(backend, id_starts_, list.parts + 1);
    view.bag_starts = Make(backend, bag_starts_, list.parts + 1);
    view.sorted_ids = Make(backend, sorted_ids_, view.ids.size());
    view.sorted_weights = Make(backend, sorted_weights_, view.ids.size());
    view.places = Make(backend, places_, view.most_bags());
    view.bag_sizes = Make(backend, bag_sizes_, bags);
    view.sorted_offsets =
        Make(backend, sorted_offsets_, list.offsets.empty() ? 0 : bags + list.parts);
  }

  Parts Read() const {
    return {Written(id_starts_),      Written(bag_starts_), Written(sorted_ids_),
            Written(sorted_weights_), Written(places_),     Written(bag_sizes_),
            Written(sorted_offsets_)};
  }

  Partitioning view;

 private:
  template <typename T>
  static T* Make(Backend& backend, DeviceArray<T>& array, int64_t size) {
    array = {backend, std::vector<T>(size, kUnwritten)};
    return array.data();
  }

  template <typename T>
  static std::vector<T> Written(const DeviceArray<T>& array) {
    std::vector<T> values = array.Read();
    while (!values.empty() && values.back() == kUnwritten) values.pop_back();
    return values;
  }

  DeviceIndices ids_;
  DeviceIndices offsets_;
  DeviceArray<float> weights_, sorted_weights_;
  DeviceArray<int64_t> sorted_ids_;
  DeviceArray<int32_t> id_starts_, bag_starts_, places_, bag_sizes_, sorted_offsets_;
};

TEST_P(BackendTest, APartGetsItsIdsInOrderAndOnlyTheBagsThatHaveThem) {
  const Placement placement{2};
  const int64_t a = placement.IdOf(0, 1);
  const int64_t b = placement.IdOf(1, 1);
  const int64_t padding = placement.IdOf(0, 2);
  const DeviceList list(backend(), {{b, a, b, padding, padding, b}, {0, 4, 4, 5, 6}, padding, 2},
                        false);
  Must(backend().Partition(std::array{list.view}));
  EXPECT_TRUE(list.Read() == (Parts{.id_starts = {0, 1, 4},
                                    .bag_starts = {0, 1, 3},
                                    .ids = {a, b, b, b},
                                    .weights = {1, 0, 2, 5},
                                    .places = {0, 0, 3},
                                    .bag_sizes = {3, 3, 1},
                                    .offsets = {0, 1, 0, 2, 3}}));
}

List RandomList(std::mt19937_64& random) {
  const auto pick = [&](const Longs& values) { return values[random() % values.size()]; };
  List list{.parts = static_cast<int32_t>(pick({1, 2, 3, 8, 300}))};
  const int64_t limit = pick({1, 5, 1000, int64_t{1} << 50});
  const int64_t longest = pick({0, 1, 4, 40});
  list.padding_id = pick({kNoPadding, 0});
  list.offsets = {0};
  for (int64_t bags = pick({0, 1, 9, 400}); bags > 0; --bags) {
    for (uint64_t n = random() % (longest + 1); n > 0; --n) {
      list.ids.push_back(static_cast<int64_t>(random() % limit));
    }
    list.offsets.push_back(std::ssize(list.ids));
  }
  if (random() % 3 == 0) list.offsets.clear();
  return list;
}

TEST_P(BackendTest, ListsPartitionedTogetherMatchAPlainLoop) {
  for (int seed = 0; seed < 24; ++seed) {
    std::mt19937_64 random(seed);
    std::vector<List> lists;
    std::deque<DeviceList> on_device;
    std::vector<Partitioning> views;
    for (int i = 0; i < seed % 8; ++i) {
      lists.push_back(RandomList(random));
      views.push_back(on_device.emplace_back(backend(), lists.back(), i % 2 == 0).view);
    }
    Must(backend().Partition(views));
    for (size_t i = 0; i < lists.size(); ++i) {
      ASSERT_TRUE(on_device[i].Read() == PartitionPlainly(lists[i]))
          << "seed " << seed << ", list " << i;
    }
  }
}

TEST_P(BackendTest, BlocksAreCopiedAtAnyWordAndNoFurther) {
  Ints values(200'000);
  std::iota(values.begin(), values.end(), 0);
  Ints want(values.size(), kUnwritten);
  const DeviceArray<int32_t> from(backend(), values);
  const DeviceArray<int32_t> to(backend(), want);
  std::vector<BlockCopy> copies;
  for (const auto& [source, target, words] : std::vector<std::array<int64_t, 3>>{
           {4, 0, 150'001}, {1, 160'002, 9000}, {5, 170'000, 0}, {199'999, 199'999, 1}}) {
    copies.push_back({from.data() + source, to.data() + target, words * 4});
    std::copy_n(values.begin() + source, words, want.begin() + target);
  }
  Must(backend().CopyBlocks(copies));
  EXPECT_EQ(to.Read(), want);
}

TEST_P(BackendTest, MarkingRowsSetsTheirBitsAndKeepsTheRest) {
  const DeviceArray<uint32_t> bits(backend(), {0, 4, 0});
  Longs many(1000, 31);
  many.back() = 0;
  const DeviceIndices first(backend(), many, true);
  const DeviceIndices second(backend(), {32, 1, 95}, false);
  Must(backend().Run(std::array<Operation, 3>{MarkRows{first.view(), bits.data()}, MarkRows{},
                                              MarkRows{second.view(), bits.data()}}));
  EXPECT_EQ(bits.Read(), (std::vector<uint32_t>{0x80000003, 5, 0x80000000}));
}

}  // namespace
}  // namespace embedshard::kernels
