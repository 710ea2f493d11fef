// Backend::Check. The words of each refusal are tested in check_test.cc.
#include <array>
#include <limits>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "tests/kernels/device_arrays.h"
#include "tests/kernels/fixture.h"

namespace embedshard::kernels {
namespace {

using Longs = std::vector<int64_t>;
using Ints = std::vector<int32_t>;

constexpr int64_t kManyBlocks = 5003;

std::string Refusal(Backend& backend, const ArrayCheck& check) {
  const absl::Status status = Must(backend.Check(std::array{check})).at(0).status;
  EXPECT_TRUE(status.ok() || absl::IsInvalidArgument(status)) << status;
  return std::string(status.message());
}

TEST_P(BackendTest, IdsThatPassBecomeRowsOfTheirPart) {
  for (const Placement placement : {Placement{1}, Placement{3}}) {
    const int32_t partition = placement.partitions - 1;
    Ints rows(kManyBlocks);
    std::iota(rows.rbegin(), rows.rend(), 0);
    Longs ids;
    for (const int32_t row : rows) ids.push_back(placement.IdOf(partition, row));
    for (const bool wide : {false, true}) {
      const DeviceIndices input(backend(), ids, wide);
      const DeviceArray<int32_t> output(backend(), Ints(ids.size(), -1));
      EXPECT_EQ(Refusal(backend(), IdCheck{input.view(), 3 * kManyBlocks, placement, partition,
                                           output.data()}),
                "");
      EXPECT_EQ(output.Read(), rows);
    }
  }
}

TEST_P(BackendTest, TheFirstBadIdIsNamed) {
  const Placement placement{2};
  for (const int64_t bad : {int64_t{-1}, int64_t{100}, int64_t{1} << 32, placement.IdOf(1, 7)}) {
    for (const int64_t position : {int64_t{0}, int64_t{2047}, int64_t{2400}, kManyBlocks - 1}) {
      Longs ids(kManyBlocks, -5);
      std::fill_n(ids.begin(), position, placement.IdOf(0, 7));
      ids[position] = bad;
      const DeviceIndices input(backend(), ids, true);
      const std::string want =
          absl::StrFormat("ids[%d] is %d, %s", position, bad,
                          bad == placement.IdOf(1, 7) ? "which shard 1" : "want");
      EXPECT_EQ(Refusal(backend(), IdCheck{input.view(), 100, placement}).substr(0, want.size()),
                want);
    }
  }
}

TEST_P(BackendTest, OffsetsThatPassGiveTheirLengthsAndACopy) {
  Ints offsets = {0};
  for (int bag = 0; bag < kManyBlocks; ++bag) {
    offsets.push_back(offsets.back() + (bag == 100 ? 9 : bag == 4500 ? 2 : 3));
  }
  const DeviceIndices input(backend(), Longs(offsets.begin(), offsets.end()), true);
  const DeviceIndices no_bags(backend(), {0}, false);
  const DeviceArray<int32_t> copy(backend(), Ints(offsets.size(), -1));
  const std::vector<Verdict> verdicts = Must(backend().Check(std::array<ArrayCheck, 3>{
      OffsetCheck{.offsets = input.view(), .id_count = offsets.back(), .copy = copy.data()},
      OffsetCheck{}, OffsetCheck{.offsets = no_bags.view()}}));
  Must(verdicts[0].status);
  EXPECT_EQ((Ints{verdicts[0].lengths.shortest, verdicts[0].lengths.longest}), (Ints{2, 9}));
  EXPECT_EQ(copy.Read(), offsets);
  EXPECT_TRUE(absl::IsInvalidArgument(verdicts[1].status));
  Must(verdicts[2].status);
  EXPECT_EQ(verdicts[2].lengths.longest, 0);
}

TEST_P(BackendTest, BadOffsetsAreRefusedAsOnTheHost) {
  for (const int64_t position : {int64_t{0}, int64_t{1}, int64_t{2048}, kManyBlocks}) {
    for (const int64_t bad : {std::numeric_limits<int64_t>::min(), int64_t{-1}, int64_t{1} << 32,
                              position == 0 ? 1 : 2 * position - 3, 2 * kManyBlocks - 1}) {
      Longs offsets;
      for (int64_t i = 0; i <= kManyBlocks; ++i) offsets.push_back(i == position ? bad : 2 * i);
      const DeviceIndices input(backend(), offsets, true);
      const absl::Status want = CheckOffsets(offsets, 2 * kManyBlocks).status();
      ASSERT_FALSE(want.ok());
      EXPECT_EQ(Refusal(backend(), OffsetCheck{input.view(), 2 * kManyBlocks}), want.message());
    }
  }
}

TEST_P(BackendTest, AMeanCountBelowItsBagsLengthIsRefused) {
  const DeviceIndices offsets(backend(), {0, 2, 2, 5}, false);
  const DeviceArray<int32_t> enough(backend(), {2, 0, 7});
  const DeviceArray<int32_t> too_few(backend(), {2, 0, 2});
  EXPECT_EQ(Refusal(backend(), OffsetCheck{offsets.view(), 5, enough.data()}), "");
  EXPECT_EQ(Refusal(backend(), OffsetCheck{offsets.view(), 5, too_few.data()}),
            "mean_counts[2] is 2, want at least 3 (the ids in the bag)");
}

// The gaps in these layouts hold NaNs, which must not count.
TEST_P(BackendTest, AValueThatIsNotFiniteIsNamedInEveryLayout) {
  constexpr int64_t kRows = 1100;
  constexpr int64_t kCols = 16;
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    const float largest = dtype == DType::kFloat16 ? 65504.0F : 0x1.FEp127F;
    for (const Layout layout : {Layout::kContiguous, Layout::kUnaligned, Layout::kPaddedByOne,
                                Layout::kPaddedByEight, Layout::kRowsReversed, Layout::kReversed}) {
      const auto refusal = [&](int64_t position) {
        std::vector<float> values(kRows * kCols, -largest);
        if (position >= 0) values[position] = std::numeric_limits<float>::infinity();
        const DeviceMatrix matrix(backend(), dtype, kRows, kCols, layout, values);
        return Refusal(backend(), FiniteCheck{matrix.view(), "x"});
      };
      EXPECT_EQ(refusal(-1), "");
      EXPECT_EQ(refusal(6), "x[0, 6] is inf, want a finite value");
      EXPECT_EQ(refusal(kRows * kCols - 1), "x[1099, 15] is inf, want a finite value");
    }
  }
  EXPECT_EQ(Refusal(backend(), FiniteCheck{{nullptr, DType::kFloat32, 0, 4}, "x"}), "");
}

TEST_P(BackendTest, ALargeMatrixIsCheckedToItsEnd) {
  constexpr int64_t kRows = 70'001;
  std::vector<float> values(kRows * 128, 1);
  values.back() = std::numeric_limits<float>::quiet_NaN();
  const DeviceArray<float> matrix(backend(), values);
  EXPECT_EQ(Refusal(backend(), FiniteCheck{{matrix.data(), DType::kFloat32, kRows, 128}, "x"}),
            "x[70000, 127] is nan, want a finite value");
  EXPECT_EQ(Refusal(backend(), FiniteCheck{{matrix.data(), DType::kFloat32, kRows, 127, 128}, "x"}),
            "");
}

}  // namespace
}  // namespace embedshard::kernels
