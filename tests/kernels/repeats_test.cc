// Bags that hold one id many times in a row, as those filled up with a default id do.
#include <cstdint>
#include <limits>
#include <vector>

#include "tests/kernels/comparison.h"
#include "tests/kernels/device_batch.h"
#include "tests/kernels/fixture.h"

namespace embedshard::kernels {
namespace {

TEST_P(BackendTest, BagsFilledUpWithOneIdMatchTheReference) {
  for (const int64_t length : {16, 37, 300}) {
    for (const int64_t dim : {3, 64, 128}) {
      Generator draw(length + dim);
      draw.set_coarse(true);
      Scenario scenario{.tables = {draw.Table(9, dim, draw.Pick(kDTypes))}};
      if (draw.OneIn(3)) scenario.tables[0].padding_row = draw.Between(0, 1);
      for (const Pooling pooling : kPoolings) {
        std::vector<int64_t> ids;
        std::vector<int64_t> offsets = {0};
        for (int bag = 0; bag < 8; ++bag) {
          for (const int64_t id : draw.DrawIds(draw.Between(0, 6), 9, Ids::kUniform)) {
            ids.push_back(id);
          }
          offsets.push_back(offsets.back() + length);
          ids.resize(offsets.back(), 1);
        }
        HostFeature& feature = draw.AddFeature(scenario, 0, pooling, ids, offsets);
        if (pooling == Pooling::kSum && draw.OneIn(2)) {
          feature.id_weights = draw.Values(offsets.back(), DType::kFloat32);
        }
      }
      ExpectMatchesReference(backend(), scenario);
    }
  }
}

TEST_P(BackendTest, ABagOfOneInfiniteRowSumsToInfinity) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const int64_t length : {8, 1001}) {
    const Scenario scenario{{{.rows = 1, .dim = 4, .values = {{kInfinity, 1, -kInfinity, 0}}}},
                            {{.pooling = Pooling::kSum,
                              .ids = std::vector<int64_t>(length),
                              .offsets = {0, length},
                              .gradient = std::vector<float>(4)}}};
    EXPECT_TRUE(SameBits(DeviceBatch(backend(), scenario).Lookup()[0],
                         {kInfinity, static_cast<float>(length), -kInfinity, 0}));
  }
}

}  // namespace
}  // namespace embedshard::kernels
