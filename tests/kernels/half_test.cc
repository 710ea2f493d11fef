// Every 16-bit value, and the floats at and beside every point where rounding changes.
#include "kernels/rules/half.h"

#include <cmath>
#include <limits>

#include "gtest/gtest.h"

namespace embedshard::kernels {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr uint32_t kSign = 0x8000;

template <typename Format>
class HalfTest : public testing::Test {
 protected:
  static constexpr int kMantissaBits = std::is_same_v<Format, Float16> ? 10 : 7;
  static constexpr int kBias = (1 << (14 - kMantissaBits)) - 1;
  static constexpr uint32_t kInfinite = 0x7FFFU >> kMantissaBits << kMantissaBits;

  // By the definition of the format. For infinity it gives the power of two that would come next.
  static double Magnitude(uint32_t bits) {
    const int exponent = static_cast<int>(bits >> kMantissaBits);
    const double fraction = std::ldexp(bits % (1U << kMantissaBits), -kMantissaBits);
    return exponent == 0 ? std::ldexp(fraction, 1 - kBias)
                         : std::ldexp(1 + fraction, exponent - kBias);
  }

  static float Between(uint32_t bits, double fraction) {
    return static_cast<float>(Magnitude(bits) + fraction * (Magnitude(bits + 1) - Magnitude(bits)));
  }
};

using Formats = testing::Types<Float16, BFloat16>;
TYPED_TEST_SUITE(HalfTest, Formats, );

TYPED_TEST(HalfTest, EveryFiniteValueWidensExactlyAndComesBackUnchanged) {
  for (uint32_t magnitude = 0; magnitude < this->kInfinite; ++magnitude) {
    for (const uint32_t bits : {magnitude, magnitude | kSign}) {
      const auto want = static_cast<float>(this->Magnitude(magnitude));
      const float value = TypeParam::ToFloat(bits);
      ASSERT_EQ(BitsOf(value), BitsOf(bits == magnitude ? want : -want)) << bits;
      ASSERT_EQ(TypeParam::Nearest(value), bits);
      ASSERT_EQ(TypeParam::Stochastic(value, 0), bits);
      ASSERT_EQ(TypeParam::Stochastic(value, ~0U), bits);
    }
  }
}

TYPED_TEST(HalfTest, NearestTurnsAtEveryMidpointAndTiesGoToEven) {
  for (uint32_t bits = 0; bits < this->kInfinite; ++bits) {
    const float middle = this->Between(bits, 0.5);
    ASSERT_EQ(TypeParam::Nearest(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(TypeParam::Nearest(middle), bits + bits % 2);
    ASSERT_EQ(TypeParam::Nearest(-middle), (bits + bits % 2) | kSign);
    ASSERT_EQ(TypeParam::Nearest(std::nextafter(middle, kInfinity)), bits + 1);
  }
}

TYPED_TEST(HalfTest, StochasticRoundsAwayForExactlyTheFractionDropped) {
  for (uint32_t bits = 0; bits + 1 < this->kInfinite; ++bits) {
    for (const double fraction : {0x1p-13, 0.25, 0.5, 1 - 0x1p-13}) {
      const float value = this->Between(bits, fraction);
      const auto first_away = static_cast<uint32_t>((1 - fraction) * 0x1p32);
      ASSERT_EQ(TypeParam::Stochastic(value, first_away - 1), bits) << fraction;
      ASSERT_EQ(TypeParam::Stochastic(value, first_away), bits + 1) << fraction;
      ASSERT_EQ(TypeParam::Stochastic(-value, first_away), (bits + 1) | kSign) << fraction;
    }
  }
}

TYPED_TEST(HalfTest, NearestOverflowsAndStochasticSaturates) {
  EXPECT_EQ(TypeParam::ToFloat(this->kInfinite), kInfinity);
  EXPECT_EQ(TypeParam::ToFloat(this->kInfinite | kSign), -kInfinity);
  for (const float value :
       {this->Between(this->kInfinite - 1, 0.75), std::numeric_limits<float>::max(), kInfinity}) {
    EXPECT_EQ(TypeParam::Nearest(value), this->kInfinite);
    EXPECT_EQ(TypeParam::Nearest(-value), this->kInfinite | kSign);
    EXPECT_EQ(TypeParam::Stochastic(value, ~0U), this->kInfinite - 1);
    EXPECT_EQ(TypeParam::Stochastic(-value, ~0U), (this->kInfinite - 1) | kSign);
  }
}

TYPED_TEST(HalfTest, ANanStaysANan) {
  for (uint32_t bits = this->kInfinite + 1; bits < kSign; ++bits) {
    ASSERT_TRUE(std::isnan(TypeParam::ToFloat(bits)));
    ASSERT_TRUE(std::isnan(TypeParam::ToFloat(bits | kSign)));
  }
  for (const uint32_t bits : {0x7F800001U, 0x7FC00000U, 0x7FFFFFFFU, 0xFF800001U, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(TypeParam::ToFloat(TypeParam::Nearest(FloatOf(bits)))));
    EXPECT_TRUE(std::isnan(TypeParam::ToFloat(TypeParam::Stochastic(FloatOf(bits), ~0U))));
  }
}

}  // namespace
}  // namespace embedshard::kernels
