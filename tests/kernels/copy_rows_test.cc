#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "tests/kernels/comparison.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/scenario.h"

namespace embedshard::kernels {
namespace {

// One random copy, and what it must leave.
struct DrawnCopy {
  DeviceMatrix from;
  DeviceMatrix to;
  DeviceIndices list;
  RowCopy copy;
  std::vector<float> want;
};

DrawnCopy DrawCopy(Backend& backend, Generator& draw, int64_t count, int64_t cols) {
  const int64_t mode = count == 0 ? 0 : draw.Between(0, 2);
  const bool gathers = mode == 1;
  const bool scatters = mode == 2;
  const int64_t from_rows = gathers ? draw.Between(1, 2 * count) : count;
  const int64_t to_rows = scatters ? draw.Between(count, 2 * count) : count;
  std::vector<int64_t> list;
  if (gathers) list = draw.DrawIds(count, from_rows, Ids::kUniform);
  if (scatters) {
    list.resize(to_rows);
    std::iota(list.begin(), list.end(), 0);
    for (int64_t i = 1; i < to_rows; ++i) std::swap(list[i], list[draw.Between(0, i)]);
    list.resize(count);
  }
  const DType from_dtype = draw.Pick(kDTypes);
  const DType to_dtype = draw.Pick(kDTypes);
  const std::vector<float> source = draw.Values(from_rows * cols, from_dtype);
  const std::vector<float> target = draw.Values(to_rows * cols, to_dtype);
  const auto layout = [&] {
    return static_cast<Layout>(
        draw.OneIn(2) ? 0 : draw.Between(0, static_cast<int>(Layout::kReversed)));
  };
  DrawnCopy drawn{.from = {backend, from_dtype, from_rows, cols, layout(), source},
                  .to = {backend, to_dtype, to_rows, cols, layout(), target},
                  .list = {backend, list, draw.OneIn(2)},
                  .want = target};
  drawn.copy = {.from = drawn.from.view(),
                .to = drawn.to.view(),
                .from_rows = gathers ? drawn.list.view() : IndexView(),
                .to_rows = scatters ? drawn.list.view() : IndexView(),
                .add = draw.OneIn(2)};
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t c = 0; c < cols; ++c) {
      const float value = source[(gathers ? list[i] : i) * cols + c];
      float& want = drawn.want[(scatters ? list[i] : i) * cols + c];
      want = RoundTo(to_dtype, drawn.copy.add ? want + value : value);
    }
  }
  return drawn;
}

void ExpectCopiesMatch(Backend& backend, int copies, int64_t most_elements) {
  Generator draw(copies);
  std::vector<DrawnCopy> drawn;
  std::vector<RowCopy> list;
  for (int i = 0; i < copies; ++i) {
    const int64_t cols = draw.Pick(std::array{1, 2, 3, 8, 17, 64, 130, 1030, 4096});
    drawn.push_back(DrawCopy(backend, draw, draw.Between(0, most_elements / cols + 2), cols));
    list.push_back(drawn.back().copy);
  }
  Must(backend.CopyRows(list));
  for (int i = 0; i < copies; ++i) {
    ASSERT_TRUE(SameBits(drawn[i].to.Read(), drawn[i].want)) << "copy " << i;
  }
}

TEST_P(BackendTest, RandomCopiesOfRowsAreExact) { ExpectCopiesMatch(backend(), 200, 1500); }

TEST_P(BackendTest, LargeCopiesOfRowsAreExact) { ExpectCopiesMatch(backend(), 24, 400'000); }

TEST_P(BackendTest, OneCallMakesManyCopiesAndTheNextSeesThem) {
  const DeviceMatrix a(backend(), DType::kFloat32, 3, 1, Layout::kContiguous, {1, 2, 3});
  const DeviceMatrix b(backend(), DType::kFloat16, 3, 1);
  const DeviceMatrix c(backend(), DType::kFloat32, 3, 1);
  const DeviceIndices rotation(backend(), {1, 2, 0}, true);
  Must(backend().CopyRows(
      std::array{RowCopy{.from = a.view(), .to = b.view(), .from_rows = rotation.view()},
                 RowCopy{.from = a.view(), .to = c.view(), .to_rows = rotation.view()}}));
  Must(backend().CopyRows(std::array{RowCopy{.from = b.view(), .to = a.view(), .add = true}}));
  EXPECT_TRUE(SameBits(a.Read(), {3, 5, 4}));
  EXPECT_TRUE(SameBits(c.Read(), {3, 1, 2}));
}

TEST_P(BackendTest, ACopyBroadcastsASourceWithStridesOfZero) {
  const DeviceMatrix from(backend(), DType::kFloat32, 3, 9, Layout::kOneValue,
                          std::vector<float>(27, 5));
  const DeviceMatrix to(backend(), DType::kFloat32, 3, 9);
  Must(backend().CopyRows(std::array{RowCopy{.from = from.view(), .to = to.view()}}));
  EXPECT_TRUE(SameBits(to.Read(), std::vector<float>(27, 5)));
}

TEST_P(BackendTest, ACopyWithAnEmptySideCopiesNothing) {
  const DeviceMatrix some(backend(), DType::kFloat32, 2, 1, Layout::kContiguous, {1, 2});
  const DeviceMatrix none(backend(), DType::kFloat32, 0, 1);
  Must(backend().CopyRows({}));
  Must(backend().CopyRows(std::array{RowCopy{.from = some.view(), .to = none.view()},
                                     RowCopy{.from = none.view(), .to = some.view()}}));
  EXPECT_TRUE(SameBits(some.Read(), {1, 2}));
}

}  // namespace
}  // namespace embedshard::kernels
