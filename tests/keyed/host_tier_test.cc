// Tables with a GPU budget. The CPU back end ignores a budget, so these drive a shard directly, on
// a GPU or on a back end that keeps a GPU's rules.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/engine/shard.h"
#include "tests/harness/status_matchers.h"
#include "tests/keyed/op_memory.h"
#include "tests/server/deferred_backend.h"

namespace embedshard::server {
namespace {

using harness::ValueOf;
using Ids = std::vector<int64_t>;
using Floats = std::vector<float>;
using Tables = std::vector<std::shared_ptr<TablePartition>>;

constexpr int64_t kRows = 3000;
constexpr int64_t kPadding = 2;

Ids Range(int64_t first, int64_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

// The budget that holds this many rows.
int64_t BudgetFor(int64_t rows, const TableDefinition& definition) {
  return rows * (BytesPerRow(definition) + Directory::kBytesPerSlot);
}

class HostTierTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam() && kernels::GpuCount() == 0) GTEST_SKIP() << "no GPU";
    std::unique_ptr<kernels::Backend> backend = std::make_unique<kernels::DeferredBackend>();
    if (GetParam()) backend = ValueOf(kernels::OpenBackend("cuda:0"));
    shard_.emplace(ShardId(), std::move(backend), Limits(),
                   [](const absl::Status& failure) { ADD_FAILURE() << failure; });
  }

  std::shared_ptr<TablePartition> Create(const TableDefinition& definition) {
    return ValueOf(shard_->Create(definition, 1, timing_))->first();
  }

  RowsOp Rows(const std::shared_ptr<TablePartition>& table, const Ids& ids) {
    RowsOp op;
    op.tables = {table};
    op.features = {{.ids = ValueOf(Upload(*shard_, ids, op))}};
    return op;
  }

  // Appends the weights and the optimizer's state.
  void Read(const std::shared_ptr<TablePartition>& table, const Ids& ids, Floats& seen) {
    RowsOp op = Rows(table, ids);
    for (const RowField field : FieldsOf(table->definition())) {
      const int64_t width = ShapeOf(field, table->definition())->width;
      op.fields.push_back({field, ValueOf(NewMatrix(*shard_, std::ssize(ids), width, op))});
    }
    ASSERT_OK(shard_->Read(op, timing_));
    for (const auto& [field, values] : op.fields) ASSERT_OK(Download(*shard_, values, seen));
  }

  void WriteWeights(const std::shared_ptr<TablePartition>& table, const Ids& ids) {
    RowsOp op = Rows(table, ids);
    const int64_t dim = table->definition().dim;
    op.fields = {{.values = ValueOf(RandomMatrix(*shard_, std::ssize(ids), dim, random_(), op))}};
    ASSERT_OK(shard_->Write(op, timing_));
  }

  // Each table gets these ids in bags, and the first half of them unpooled.
  LookupOp LookUp(const Tables& tables, const Ids& ids, Pooling pooling, Floats& seen) {
    Ids offsets = {0, 0};
    while (offsets.back() < std::ssize(ids)) {
      const auto length = static_cast<int64_t>(random_() % (random_() % 20 == 0 ? 400 : 6));
      offsets.push_back(std::min(offsets.back() + length, std::ssize(ids)));
    }
    LookupOp op;
    op.tables = tables;
    op.will_update = true;
    const IndexView own_ids = ValueOf(Upload(*shard_, ids, op));
    const IndexView own_offsets = ValueOf(Upload(*shard_, offsets, op));
    for (int32_t t = 0; t < std::ssize(tables); ++t) {
      op.features.push_back({t, pooling, own_ids, own_offsets});
      op.features.push_back({t, Pooling::kNone, own_ids.Slice(0, own_ids.size() / 2)});
    }
    for (const kernels::Feature& feature : op.features) {
      const int64_t dim = tables[feature.table]->definition().dim;
      op.outputs.push_back(ValueOf(NewMatrix(*shard_, feature.outputs(), dim, op)));
    }
    EXPECT_OK(shard_->Lookup(op, timing_));
    for (const MatrixView& output : op.outputs) EXPECT_OK(Download(*shard_, output, seen));
    return op;
  }

  // As with a ticket.
  void Update(const LookupOp& lookup) {
    UpdateOp op;
    static_cast<Op&>(op) = lookup;
    for (const MatrixView& output : lookup.outputs) {
      op.gradients.emplace_back(
          ValueOf(RandomMatrix(*shard_, output.rows, output.cols, random_(), op)));
    }
    op.learning_rates.assign(op.tables.size(), 0.05F);
    op.gradient_scales.assign(op.tables.size(), 1);
    ASSERT_OK(shard_->Update(op, timing_));
  }

  // Trains an indexed and two keyed tables together, and returns every value that came out.
  Floats History(TableDefinition definition, std::optional<int64_t> budget_rows) {
    if (budget_rows) definition.gpu_budget_bytes = BudgetFor(*budget_rows, definition);
    definition.padding_id = kPadding;
    Tables tables;
    for (const std::optional<Keys>& keys : std::vector<std::optional<Keys>>{
             std::nullopt, Keys{kRows}, Keys{600, WhenFull::kEvictLeastFrequent, 2, 7}}) {
      definition.name = absl::StrCat("t", tables.size());
      definition.rows = keys ? 0 : kRows;
      definition.keys = keys;
      tables.push_back(Create(definition));
      EXPECT_EQ(tables.back()->cached(), budget_rows.has_value());
    }

    random_.seed(1);
    Floats seen;
    std::optional<LookupOp> earlier;
    int step = 0;
    for (const int count : {40, 300, 0, 9000, 1, 60, 60, 2000, 300, 300, 20, 20, 700, 50}) {
      Ids ids(count);
      for (int64_t& id : ids) id = static_cast<int64_t>(random_() % (1 + random_() % kRows));
      if (count > 1 && step % 3 != 0) ids[0] = kPadding;
      // An update follows the next lookup, which may have pushed its rows out.
      LookupOp lookup = LookUp(tables, ids, step % 2 == 0 ? Pooling::kSum : Pooling::kMean, seen);
      if (earlier) Update(*earlier);
      earlier = std::move(lookup);
      if (++step % 5 == 0) WriteWeights(tables[step / 5], Range(step, 100));
    }
    for (const std::shared_ptr<TablePartition>& table : tables) {
      Read(table, Range(0, kRows), seen);
      EXPECT_OK(shard_->Drop(table->name(), 0, false, timing_));
    }
    return seen;
  }

 private:
  std::optional<Shard> shard_;
  Timing timing_;
  std::mt19937_64 random_{0};  // NOLINT(cert-*): a history must repeat.
};

TEST_P(HostTierTest, EveryResultHasTheBitsOfATableThatIsAllOnTheGpu) {
  // With the rows that each budget holds.
  const std::vector<std::pair<TableDefinition, int64_t>> cases = {
      {{.dim = 32, .optimizer = Optimizer::RowwiseAdagrad()}, 250},
      {{.dim = 17, .optimizer = Optimizer::Adam(), .dtype = DType::kBFloat16}, 250},
      {{.dim = 24, .optimizer = Optimizer::Adagrad(), .dtype = DType::kFloat16}, 0}};
  for (const auto& [definition, budget_rows] : cases) {
    const Floats expected = History(definition, std::nullopt);
    const Floats seen = History(definition, budget_rows);
    ASSERT_EQ(seen.size(), expected.size());
    EXPECT_EQ(std::memcmp(seen.data(), expected.data(), seen.size() * sizeof(float)), 0)
        << NameOf(definition.optimizer.kind);
  }
}

TEST_P(HostTierTest, HotRowsStayOnTheGpuWhileColdOnesPassThrough) {
  TableDefinition definition{.name = "t", .rows = kRows, .dim = 16};
  definition.gpu_budget_bytes = BudgetFor(200, definition);
  const std::shared_ptr<TablePartition> table = Create(definition);
  Floats seen;
  for (int64_t first = 50; first < kRows; first += 50) {
    Update(LookUp({table}, Range(0, 50), Pooling::kSum, seen));
    Update(LookUp({table}, Range(first, 50), Pooling::kSum, seen));
  }
  EXPECT_EQ(table->counters().cache_misses, kRows);
  EXPECT_EQ(table->counters().cache_hits, kRows - 2 * 50);
  EXPECT_EQ(table->counters().host_bytes, kRows * BytesPerRow(definition));
  // The budget, and a quarter more than one call's missing rows.
  EXPECT_LE(table->memory_bytes(), BudgetFor(200 + 50 + 50 / 4, definition));
}

TEST_P(HostTierTest, ABudgetThatHoldsTheWholeTableNeedsNoHostMemory) {
  TableDefinition definition{.name = "t", .rows = kRows, .dim = 16};
  definition.gpu_budget_bytes = kRows * BytesPerRow(definition);
  const std::shared_ptr<TablePartition> table = Create(definition);
  EXPECT_EQ(table->counters().host_bytes, 0);
  EXPECT_EQ(table->memory_bytes(), *definition.gpu_budget_bytes);
}

INSTANTIATE_TEST_SUITE_P(All, HostTierTest, testing::Bool(),
                         [](const auto& device) { return device.param ? "Cuda" : "Deferred"; });

}  // namespace
}  // namespace embedshard::server
