#include "kernels/check.h"

#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/rules/half.h"

namespace embedshard::kernels {
namespace {

using Longs = std::vector<int64_t>;
using Ints = std::vector<int32_t>;

constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();

testing::AssertionResult Refuses(const absl::Status& status, const std::string& words) {
  if (absl::IsInvalidArgument(status) && status.message().find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "got " << status << ", want a refusal with: " << words;
}

TEST(CheckIdsTest, IdsInRangePass) {
  EXPECT_TRUE(CheckIds(Longs{0, 9}, 10).ok());
  EXPECT_TRUE(CheckIds(Ints{std::numeric_limits<int32_t>::max()}, kMaxRows).ok());
  EXPECT_TRUE(CheckIds(Longs{kHighest - 1}, kHighest).ok());
  EXPECT_TRUE(CheckIds(Longs{}, 0).ok());
}

TEST(CheckIdsTest, AnIdOutOfRangeIsNamedAtAnyPosition) {
  for (const int64_t bad : {int64_t{10}, int64_t{-1}, int64_t{1} << 32, kLowest, kHighest}) {
    for (int position = 0; position < 37; ++position) {
      Longs ids(37, 9);
      ids[position] = bad;
      ASSERT_TRUE(Refuses(CheckIds(ids, 10),
                          "ids[" + std::to_string(position) + "] is " + std::to_string(bad)));
    }
  }
  EXPECT_TRUE(Refuses(CheckIds(Ints{0, -1}, kHighest), "ids[1] is -1"));
  EXPECT_TRUE(Refuses(CheckIds(Ints{0}, 0), "ids[0] is 0"));
}

TEST(CheckOffsetsTest, GoodOffsetsGiveTheRangeOfLengths) {
  const auto range = [](IndexView offsets, int64_t ids) {
    const BagLengths lengths = CheckOffsets(offsets, ids).value();
    return Ints{lengths.shortest, lengths.longest};
  };
  EXPECT_EQ(range(Longs{0, 2, 7, 10}, 10), (Ints{2, 5}));
  EXPECT_EQ(range(Ints{0, 3, 6}, 6), (Ints{3, 3}));
  EXPECT_EQ(range(Ints{0, 0, 4, 4}, 4), (Ints{0, 4}));
  EXPECT_EQ(range(Ints{0}, 0), (Ints{0, 0}));
}

TEST(CheckOffsetsTest, BadOffsetsAreNamed) {
  EXPECT_TRUE(Refuses(CheckOffsets(Longs{}, 0).status(), "no offsets"));
  EXPECT_TRUE(Refuses(CheckOffsets(Longs{0}, 3).status(), "offsets[0] is 0"));
  EXPECT_TRUE(Refuses(CheckOffsets(Longs{1, 3}, 3).status(), "offsets[0] is 1"));
  EXPECT_TRUE(Refuses(CheckOffsets(Ints{0, 2}, 3).status(), "offsets[1] is 2"));
  EXPECT_TRUE(Refuses(CheckOffsets(Ints{0, 3, 2, 5}, 5).status(), "offsets[2] is 2"));
  EXPECT_TRUE(Refuses(CheckOffsets(Longs{0, 9}, 5).status(), "offsets[1] is 9"));
  EXPECT_TRUE(Refuses(CheckOffsets(Longs(3, -1'000'000'000'000), 5).status(), "is -1000000000000"));
  EXPECT_TRUE(Refuses(CheckOffsets(Longs{0, kLowest, 5}, 5).status(), "offsets[1]"));
  EXPECT_TRUE(Refuses(CheckOffsets(Longs{0, kMaxBatchSize + 1}, kMaxBatchSize + 1).status(),
                      "2147483648 ids"));
}

TEST(CheckFiniteTest, ExactlyTheNansAndInfinitiesOfEachTypeAreRefused) {
  for (uint32_t bits = 0; bits <= 0xFFFF; ++bits) {
    const auto half = static_cast<uint16_t>(bits);
    const float full = FloatOf(bits << 16 | bits);
    ASSERT_EQ(CheckFinite({&half, DType::kFloat16, 1, 1}, "x").ok(),
              std::isfinite(Float16::ToFloat(half)));
    ASSERT_EQ(CheckFinite({&half, DType::kBFloat16, 1, 1}, "x").ok(),
              std::isfinite(BFloat16::ToFloat(half)));
    ASSERT_EQ(CheckFinite({&full, DType::kFloat32, 1, 1}, "x").ok(), std::isfinite(full));
  }
}

TEST(CheckFiniteTest, OnlyTheElementsOfAStridedMatrixCount) {
  std::vector<float> values(60);
  values[23] = std::numeric_limits<float>::infinity();
  const auto check = [&](int64_t first, int64_t rows, int64_t cols, int64_t down, int64_t across) {
    return CheckFinite({&values[first], DType::kFloat32, rows, cols, down, across}, "gradient");
  };
  EXPECT_TRUE(Refuses(check(0, 6, 10, 10, 1), "gradient[2, 3] is inf"));
  EXPECT_TRUE(Refuses(check(0, 10, 6, 1, 10), "gradient[3, 2] is inf"));
  EXPECT_TRUE(Refuses(check(59, 6, 10, -10, -1), "gradient[3, 6] is inf"));
  EXPECT_TRUE(Refuses(check(23, 4, 4, 0, 0), "gradient[0, 0] is inf"));
  EXPECT_TRUE(check(0, 6, 3, 10, 1).ok());
  EXPECT_TRUE(check(0, 6, 5, 10, 2).ok());
  EXPECT_TRUE(check(23, 0, 10, 10, 1).ok());
}

}  // namespace
}  // namespace embedshard::kernels
