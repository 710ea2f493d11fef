#include "tests/durability/ordered_tables.h"

#include <random>
#include <string>

#include "base/status_macros.h"

namespace embedshard {
namespace {

constexpr int kDim = 4;
constexpr int kIdsInAPart = 24;
constexpr int64_t kIds = 120;
constexpr int64_t kCapacity = 30;

std::string PrefixOf(int owner) { return "ordered-" + std::to_string(owner); }

Snapshot OwnPart(Snapshot snapshot, int owner) {
  std::erase_if(snapshot, [&](auto& array) { return !array.first.starts_with(PrefixOf(owner)); });
  return snapshot;
}

}  // namespace

std::vector<Table> OrderedTables(const Fleet& fleet, int owner) {
  std::vector<Table> tables;
  for (TableDefinition table : std::vector<TableDefinition>{
           {.name = "-indexed", .rows = kIds},
           {.name = "-recent", .keys = Keys{kCapacity, WhenFull::kEvictLeastRecent}},
           {.name = "-frequent", .keys = Keys{kCapacity, WhenFull::kEvictLeastFrequent, 2, 12}}}) {
    table.name = PrefixOf(owner) + table.name;
    table.dim = kDim;
    table.optimizer = Optimizer::RowwiseAdagrad();
    table.sharding = Sharding::kRows;
    tables.push_back(ValueOf(fleet.CreateTable(table)));
  }
  return tables;
}

absl::Status OrderedPart::Add(const Fleet& fleet, std::span<const Table> tables, int trainer,
                              int step, std::vector<SavedFeature>& saved,
                              std::vector<ConstMatrixView>& gradients) {
  if (tables.empty()) return absl::OkStatus();
  std::seed_seq seed = {trainer, step};
  std::mt19937 random(seed);
  // A sum of two terms has no order, so each rank repeats the low ids, and the shards add them.
  Ids ids(kIdsInAPart);
  for (int64_t& id : ids) {
    id = static_cast<int64_t>(random() % kIds);
    id >>= random() % 7;
  }
  std::vector<Feature> features;
  std::vector<MatrixView> rows;
  for (const Table& table : tables) {
    features.push_back({table, {.ids = ids, .by_rows = false}});
    rows.push_back(ViewOf(values_.emplace_back(ids.size() * kDim), kDim));
  }
  std::vector<SavedFeature> own;
  ES_RETURN_IF_ERROR(fleet.Lookup(features, rows, &own));
  // The gradients depend on the rows, so a lookup that is out of turn shows too.
  for (const MatrixView& row : rows) {
    for (float& value : std::span(static_cast<float*>(row.data), ids.size() * kDim)) {
      value += std::uniform_real_distribution<float>(-1, 1)(random);
    }
  }
  saved.insert(saved.end(), own.begin(), own.end());
  gradients.insert(gradients.end(), rows.begin(), rows.end());
  return absl::OkStatus();
}

void ExpectAsUndisturbed(const Fleet& fleet, int owner, int ranks,
                         const std::multimap<int, Snapshot>& seen) {
  for (const Table& table : OrderedTables(fleet, owner)) ASSERT_OK(fleet.DropTable(table.name()));
  const std::vector<Table> tables = OrderedTables(fleet, owner);
  int step = 0;
  for (const auto& [steps, snapshot] : seen) {
    for (; step < steps; ++step) {
      OrderedPart part;
      std::vector<SavedFeature> saved;
      std::vector<ConstMatrixView> gradients;
      for (int rank = 0; rank < ranks; ++rank) {
        ASSERT_OK(part.Add(fleet, tables, owner + rank, step, saved, gradients));
      }
      ASSERT_OK(fleet.Update(saved, gradients));
    }
    EXPECT_TRUE(Same(OwnPart(snapshot, owner), OwnPart(SnapshotOf(fleet), owner)))
        << "after " << steps << " steps";
  }
  EXPECT_EQ(std::ssize(ValueOf(tables[1].Ids())), kCapacity) << "too few steps to evict";
}

}  // namespace embedshard
