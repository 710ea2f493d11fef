// Backend::CheckJagged and Backend::Screen.
#include <algorithm>
#include <cmath>
#include <optional>
#include <random>
#include <vector>

#include "tests/kernels/device_arrays.h"
#include "tests/kernels/fixture.h"

namespace embedshard::kernels {
namespace {

using Longs = std::vector<int64_t>;
using Ints = std::vector<int32_t>;
using Floats = std::vector<float>;

struct Sample {
  Longs ids;
  Longs offsets;
  Longs limits;
  Floats weights;
};

struct Copies {
  Longs ids;
  Ints offsets;
  Floats weights;
  std::vector<KeySummary> summaries;
};

// Nothing if the batch is refused.
std::optional<Copies> Checked(Backend& backend, const Sample& sample, bool wide = true) {
  const auto keys = static_cast<int32_t>(sample.limits.size());
  const auto bags =
      static_cast<int32_t>(sample.offsets.empty() ? 0 : (sample.offsets.size() - 1) / keys);
  const DeviceIndices ids(backend, sample.ids, wide);
  const DeviceIndices offsets(backend, sample.offsets, wide);
  const DeviceArray<int64_t> limits(backend, sample.limits);
  const DeviceArray<float> weights(backend, sample.weights);
  const DeviceArray<int64_t> id_copy(backend, Longs(sample.ids.size(), -7));
  const DeviceArray<int32_t> offset_copy(backend,
                                         Ints(sample.offsets.empty() ? 0 : keys * (bags + 1), -7));
  const DeviceArray<float> weight_copy(backend, Floats(sample.weights.size(), -7));
  std::vector<KeySummary> summaries(keys);
  if (!Must(backend.CheckJagged(
          {ids.view(), offsets.view(), weights.data(), keys, bags, limits.data(), id_copy.data(),
           offset_copy.data(), weight_copy.data()},
          summaries))) {
    return std::nullopt;
  }
  return Copies{id_copy.Read(), offset_copy.Read(), weight_copy.Read(), summaries};
}

// Key k has ids below 10 + k, in bags of k % 4 to k % 7 + 3. Both take many blocks of a GPU.
Sample Drawn(int keys, int bags) {
  std::mt19937 random(keys);
  Sample sample{.offsets = {0}};
  for (int key = 0; key < keys; ++key) {
    sample.limits.push_back(10 + key);
    for (int bag = 0; bag < bags; ++bag) {
      for (int n = std::uniform_int_distribution(key % 4, key % 7 + 3)(random); n > 0; --n) {
        sample.ids.push_back(static_cast<int64_t>(random() % (10 + key)));
        sample.weights.push_back(static_cast<float>(sample.ids.size()));
      }
      sample.offsets.push_back(std::ssize(sample.ids));
    }
  }
  return sample;
}

TEST_P(BackendTest, AJaggedBatchIsCopiedWithOffsetsForEachKey) {
  const Copies copies =
      Checked(backend(), {{4, -9, 1, 2, -3}, {0, 1, 1, 2, 2, 2, 5}, {5, kUnusedKey, kAnyId}})
          .value();
  EXPECT_EQ(copies.ids, (Longs{4, -7, 1, 2, -3}));
  EXPECT_EQ(copies.offsets, (Ints{0, 1, 1, 0, 1, 1, 0, 0, 3}));
  EXPECT_EQ(Checked(backend(), {{3, 0}, {}, {4}}).value().ids, (Longs{3, 0}));
  EXPECT_EQ(Checked(backend(), {{}, {0}, {4, 4}}).value().offsets, (Ints{0, 0}));
}

TEST_P(BackendTest, EachKeyOfAJaggedBatchGetsItsCountAndItsRangeOfLengths) {
  for (const auto& [keys, bags] : {std::pair{1, 5000}, {3, 2048}, {300, 7}, {2, 1}}) {
    const Sample sample = Drawn(keys, bags);
    for (const bool wide : {false, true}) {
      const Copies copies = Checked(backend(), sample, wide).value();
      EXPECT_EQ(copies.ids, sample.ids);
      EXPECT_EQ(copies.weights, sample.weights);
      for (int key = 0; key < keys; ++key) {
        const int64_t* const own = &sample.offsets[size_t{1} * key * bags];
        Longs lengths;
        for (int bag = 0; bag < bags; ++bag) {
          lengths.push_back(own[bag + 1] - own[bag]);
          ASSERT_EQ(copies.offsets[key * (bags + 1) + bag + 1], own[bag + 1] - own[0]);
        }
        EXPECT_EQ(copies.summaries[key].ids, own[bags] - own[0]);
        EXPECT_EQ(copies.summaries[key].lengths.shortest, std::ranges::min(lengths));
        EXPECT_EQ(copies.summaries[key].lengths.longest, std::ranges::max(lengths));
      }
    }
  }
}

TEST_P(BackendTest, OneBadValueAnywhereInAJaggedBatchIsFound) {
  constexpr int64_t kBags = 2500;
  const Sample good = Drawn(3, kBags);
  for (int key = 0; key < 3; ++key) {
    for (const int64_t at : {good.offsets[key * kBags], good.offsets[(key + 1) * kBags] - 1}) {
      for (const int64_t id : {int64_t{-1}, good.limits[key], (int64_t{1} << 32) + 1}) {
        Sample bad = good;
        bad.ids[at] = id;
        EXPECT_FALSE(Checked(backend(), bad)) << id << " at " << at;
      }
      Sample bad = good;
      bad.weights[at] = INFINITY;
      EXPECT_FALSE(Checked(backend(), bad)) << at;
    }
  }
  for (const int64_t at : {int64_t{0}, int64_t{2048}, kBags, 2 * kBags + 1, 3 * kBags}) {
    for (const int64_t offset : {int64_t{-1}, INT64_MIN, INT64_MAX, std::ssize(good.ids) + 1,
                                 good.offsets[at] + (int64_t{1} << 32), good.offsets[1] + 1}) {
      Sample bad = good;
      bad.offsets[at] = offset;
      EXPECT_FALSE(Checked(backend(), bad)) << offset << " at " << at;
    }
  }
  EXPECT_TRUE(Checked(backend(), good));
}

bool Alarms(Backend& backend, const std::vector<ConstMatrixView>& matrices) {
  const DeviceArray<float> alarm(backend, {-1, 5});
  Must(backend.Screen(matrices, std::as_writable_bytes(std::span(alarm.data(), 1)), /*stream=*/0));
  Must(backend.Follow(0));
  const Floats values = alarm.Read();
  EXPECT_TRUE(std::isnan(values[0]) || values[0] == -1);
  EXPECT_EQ(values[1], 5);
  return std::isnan(values[0]);
}

TEST_P(BackendTest, AScreenSoundsItsAlarmOnlyForAnElementThatIsNotFinite) {
  constexpr int64_t kRows = 700;
  constexpr int64_t kCols = 24;
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    // The gaps between rows hold NaNs.
    for (const Layout layout :
         {Layout::kContiguous, Layout::kUnaligned, Layout::kPaddedByEight, Layout::kTransposed}) {
      Floats values(kRows * kCols, 65000);
      const DeviceMatrix good(backend(), dtype, kRows, kCols, layout, values);
      std::vector<ConstMatrixView> many(40, good.view());  // More than one launch takes.
      EXPECT_FALSE(Alarms(backend(), many));
      for (const int64_t at : {int64_t{0}, int64_t{9001}, kRows * kCols - 1}) {
        values[at] = at == 0 ? NAN : -INFINITY;
        const DeviceMatrix bad(backend(), dtype, kRows, kCols, layout, values);
        values[at] = 1;
        many.back() = bad.view();
        EXPECT_TRUE(Alarms(backend(), many)) << at;
      }
    }
  }
}

}  // namespace
}  // namespace embedshard::kernels
