// Tables whose offsets overflow 32 bits. They are too large to mirror on the host, so they start
// constant, and a scan finds every element that has changed.
#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "kernels/rules/half.h"
#include "tests/kernels/comparison.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/scenario.h"

namespace embedshard::kernels {
namespace {

using Changes = std::map<int64_t, float>;  // By index of the element.

// A float16 table of ones.
class HugeTable {
 public:
  HugeTable(Backend& backend, int64_t rows, int64_t dim, const Optimizer& optimizer)
      : backend_(backend), weights_(Must(backend.Allocate(rows * dim * 2, Memory::kDevice))) {
    if (optimizer.kind == Optimizer::Kind::kRowwiseAdagrad) {
      state_ = Must(backend.Allocate(rows * sizeof(float), Memory::kDevice));
    }
    view_ = {.weights = {weights_.data(), DType::kFloat16, rows, dim},
             .optimizer = optimizer,
             .state = state_.data<float>()};
    Must(backend.Initialize(view_, Initializer::Constant(1)));
  }

  const TableView& view() const { return view_; }
  Changes ChangedWeights() const { return Scan(weights_, DType::kFloat16, 1); }
  Changes ChangedState() const { return Scan(state_, DType::kFloat32, 0); }

 private:
  // Stops soon after it has found more than any test expects.
  Changes Scan(const Buffer& buffer, DType dtype, float initial) const {
    constexpr size_t kChunk = 1 << 20;
    const size_t size = SizeOf(dtype);
    const Buffer chunk = Must(backend_.Allocate(kChunk, Memory::kPinned));
    std::vector<std::byte> unchanged(kChunk);
    for (int64_t i = 0; i * size < kChunk; ++i) StoreElement(unchanged.data(), dtype, i, initial);
    Changes changes;
    for (size_t at = 0; at < buffer.size() && changes.size() < 1000; at += kChunk) {
      const size_t bytes = std::min(kChunk, buffer.size() - at);
      Transfer(backend_, buffer.data() + at, chunk.data(), bytes);
      if (std::memcmp(chunk.data(), unchanged.data(), bytes) == 0) continue;
      for (int64_t i = 0; i * size < bytes; ++i) {
        const float value = LoadElement(chunk.data(), dtype, i);
        if (value != initial) changes[static_cast<int64_t>(at / size) + i] = value;
      }
    }
    return changes;
  }

  Backend& backend_;
  Buffer weights_;
  Buffer state_;
  TableView view_;
};

bool HasGiB(Backend& backend, int64_t gib) { return Must(backend.Usage()).free_bytes >= gib << 30; }

TEST_P(BackendTest, TheLastRowOfALargeTableIsReachedWithBothWidthsOfId) {
  if (!HasGiB(backend(), 6)) GTEST_SKIP() << "needs 6 GiB";
  constexpr int64_t kLast = 1 << 24;
  constexpr int64_t kDim = 128;
  const HugeTable table(backend(), kLast + 1, kDim, Optimizer::RowwiseAdagrad());
  const std::unique_ptr<Plan> plan = backend().NewPlan();
  const DeviceIndices offsets(backend(), {0, 1}, true);
  // Gradients of 3 and 4 take the accumulator to 9 and 25, so each of these steps is 1/4.
  float weight = 1;
  for (const bool wide : {false, true}) {
    const DeviceIndices ids(backend(), {kLast}, wide);
    const DeviceMatrix gradient(backend(), DType::kFloat32, 1, kDim, Layout::kContiguous,
                                std::vector<float>(kDim, wide ? 4 : 3));
    std::array features = {Feature{.ids = ids.view(), .offsets = offsets.view()}};
    const Batch batch{{&table.view(), 1}, features};
    Must(backend().MakePlan(batch, *plan));
    Must(backend().Apply(batch, *plan, std::array<ConstMatrixView, 1>{gradient.view()},
                         std::array{TableStep{.lr = wide ? 0.3125F : 0.25F}}));
    weight -= 0.25F;
    for (const Pooling pooling : kPoolings) {
      features[0].pooling = pooling;
      const DeviceMatrix output(backend(), DType::kFloat32, 1, kDim);
      Must(backend().Lookup(batch, {&output.view(), 1}));
      // Each step may round to a neighbour, at most 2^-11 off.
      for (const float value : output.Read()) ASSERT_NEAR(value, weight, 0x1p-10);
    }
  }
  const Changes changed = table.ChangedWeights();
  ASSERT_EQ(std::ssize(changed), kDim);
  EXPECT_EQ(changed.begin()->first, kLast * kDim);
  EXPECT_EQ(table.ChangedState(), (Changes{{kLast, 25}}));

  const DeviceIndices last(backend(), {kLast}, false);
  const DeviceMatrix row(backend(), DType::kFloat32, 1, kDim, Layout::kContiguous,
                         std::vector<float>(kDim, 8));
  const MatrixView weights = table.view().weights;
  Must(backend().CopyRows({{{.from = row.view(), .to = weights, .to_rows = last.view()}}}));
  Must(backend().CopyRows(
      {{{.from = weights, .to = row.view(), .from_rows = last.view(), .add = true}}}));
  EXPECT_TRUE(SameBits(row.Read(), std::vector<float>(kDim, 16)));
  const Changes written = table.ChangedWeights();
  ASSERT_EQ(std::ssize(written), kDim);
  EXPECT_EQ(*written.begin(), Changes::value_type(kLast * kDim, 8));
}

TEST_P(BackendTest, LargeTablesMayHaveMoreThan32BitsOfRowsTogether) {
  if (backend().is_host()) GTEST_SKIP() << "too much memory to take from a host";
  if (!HasGiB(backend(), 14)) GTEST_SKIP() << "needs 14 GiB";
  const std::array<HugeTable, 3> tables = {
      {{backend(), 1000, 1, Optimizer::Sgd()},
       {backend(), kMaxRows, 1, Optimizer::Sgd()},
       {backend(), (int64_t{1} << 31) + 9, 1, Optimizer::Sgd()}}};
  const std::array views = {tables[0].view(), tables[1].view(), tables[2].view()};
  const std::unique_ptr<Plan> plan = backend().NewPlan();
  std::array<Changes, 3> want;
  // A short list and a long one, which may be sorted in different ways. Every weight stays an
  // integer of at most 2048, which float16 holds exactly.
  for (const int64_t count : {300, 40'000}) {
    std::vector<DeviceIndices> ids;
    std::vector<Feature> features;
    std::vector<std::vector<int64_t>> host_ids(views.size());
    for (int32_t t = 0; t < std::ssize(views); ++t) {
      const int64_t last = views[t].weights.rows - 1;
      for (int64_t i = 0; i < count; ++i) {
        const int64_t id = i % 2 == 0 ? last - i % 100 : last / 100 * (i % 100 - 1);
        host_ids[t].push_back(id);
        want[t].try_emplace(id, 1).first->second -= 1;
      }
      ids.emplace_back(backend(), host_ids[t], true);
      features.push_back({.table = t, .ids = ids.back().view()});
    }
    const Batch batch{views, features};
    const DeviceMatrix ones(backend(), DType::kFloat32, count, 1, Layout::kContiguous,
                            std::vector<float>(count, 1));
    Must(backend().MakePlan(batch, *plan));
    Must(backend().Apply(batch, *plan, std::vector<ConstMatrixView>(views.size(), ones.view()),
                         std::vector<TableStep>(views.size(), {.lr = 1})));
    for (size_t t = 0; t < views.size(); ++t) {
      const DeviceMatrix output(backend(), DType::kFloat32, count, 1);
      Must(backend().Lookup({views, {&features[t], 1}}, {&output.view(), 1}));
      std::vector<float> rows;
      for (const int64_t id : host_ids[t]) rows.push_back(want[t][id]);
      EXPECT_TRUE(SameBits(output.Read(), rows)) << "table " << t << ", " << count << " ids";
    }
  }
  for (size_t t = 0; t < views.size(); ++t) EXPECT_EQ(tables[t].ChangedWeights(), want[t]) << t;
}

}  // namespace
}  // namespace embedshard::kernels
