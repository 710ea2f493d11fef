// A short, fixed run of each fuzz target, for builds without libFuzzer.
#include <gtest/gtest.h>

#include <random>

#include "tests/fuzz/targets.h"

namespace embedshard::fuzz {
namespace {

class FuzzTest : public testing::TestWithParam<std::string> {};

TEST_P(FuzzTest, SeedsAreAcceptedAndSomeOfTheirMutantsAreRefused) {
  const Target target = Targets().at(GetParam());
  std::minstd_rand random(1);
  int refused = 0;
  for (const std::string& seed : target.seeds()) {
    EXPECT_TRUE(target.run(seed)) << testing::PrintToString(seed);
    for (int i = 0; i < 50; ++i) {
      std::string input = seed;
      if (target.mutate != nullptr && i % 2 == 0) {
        target.mutate(input, random());
      } else {
        input[random() % input.size()] = static_cast<char>(random());
      }
      refused += target.run(input) ? 0 : 1;
    }
  }
  EXPECT_GT(refused, 0);
}

INSTANTIATE_TEST_SUITE_P(, FuzzTest,
                         testing::Values("wire", "lane", "request", "checkpoint", "weights"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace embedshard::fuzz
