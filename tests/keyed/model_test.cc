// Random histories of a keyed table, checked after each call against maps that follow its rules.
#include <algorithm>
#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <random>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/rules/random.h"
#include "table/layout.h"
#include "tests/end_to_end/fixture.h"

namespace embedshard {
namespace {

// One float for each id: weights, or summed gradients.
using Values = std::map<int64_t, float>;

// A table of one column under SGD with a rate of 1. Gradients are small whole numbers, so their
// sums are exact in any order.
class Model {
 public:
  // `share` is each shard's part of the capacity.
  Model(const TableDefinition& definition, int shards, int64_t share, Values initial)
      : keys_(*definition.keys),
        layout_(TableLayout::Of(definition, shards)),
        share_(share),
        initial_(std::move(initial)) {}

  float Weight(int64_t id) const {
    return rows_.contains(id) ? rows_.at(id).weight : initial_.at(id);
  }

  Ids ids() const {
    Ids ids;
    for (const auto& [id, row] : rows_) ids.push_back(id);
    return ids;
  }

  // False if it is refused.
  bool Update(const Values& gradients) {
    Model next = *this;
    ++next.step_;
    for (const auto& [id, gradient] : gradients) next.See(id, gradient);
    if (!next.Fits()) return false;
    *this = std::move(next);
    Trim();
    return true;
  }

  bool Write(int64_t id, float weight) {
    Model next = *this;
    next.rows_[id].weight = weight;
    next.rows_[id].stamp = step_;
    if (!next.Fits()) return false;
    *this = std::move(next);
    Trim();
    return true;
  }

 private:
  struct Entry {
    float weight = 0;
    int64_t stamp = 0;
    int64_t uses = 0;
  };

  void See(int64_t id, float gradient) {
    if (!rows_.contains(id)) {
      candidates_[id].stamp = step_;
      if (++candidates_[id].uses < keys_.admit_after) return;
      candidates_.erase(id);
      rows_[id].weight = initial_.at(id);
    }
    rows_[id] = {rows_[id].weight - gradient, step_, rows_[id].uses + 1};
  }

  std::map<int, Ids> IdsByShard() const {
    std::map<int, Ids> shards;
    for (const auto& [id, row] : rows_) shards[layout_.ShardOf(id)].push_back(id);
    return shards;
  }

  bool Fits() const {
    const auto fits = [&](const auto& shard) { return std::ssize(shard.second) <= share_; };
    return keys_.when_full != WhenFull::kRefuse || std::ranges::all_of(IdsByShard(), fits);
  }

  void Trim() {
    const auto expired = [&](const auto& entry) {
      return keys_.time_to_live != 0 && step_ - entry.second.stamp >= keys_.time_to_live;
    };
    std::erase_if(rows_, expired);
    std::erase_if(candidates_, expired);
    for (auto& [shard, ids] : IdsByShard()) {
      std::ranges::sort(ids, {}, [&](int64_t id) {
        const Entry& row = rows_.at(id);
        const bool counted = keys_.when_full == WhenFull::kEvictLeastFrequent && row.stamp < step_;
        return std::tuple(row.stamp == step_, counted ? row.uses : 0, row.stamp, kernels::Mix(id));
      });
      for (int64_t i = 0; i < std::ssize(ids) - share_; ++i) rows_.erase(ids[i]);
    }
  }

  Keys keys_;
  TableLayout layout_;
  int64_t share_;
  Values initial_;
  int64_t step_ = 0;
  std::map<int64_t, Entry> rows_;
  std::map<int64_t, Entry> candidates_;
};

// A lookup of bags, and the update that may follow it.
struct Pending {
  Ids ids;
  Ids offsets = {0};
  Floats gradient;
  Values sums;
  std::vector<SavedFeature> saved;
};

class KeyedModelTest : public FleetTest {
 protected:
  void RunHistory(const Keys& keys, uint64_t seed) {
    random_.seed(seed);
    universe_ = {0, -1, std::numeric_limits<int64_t>::min(), std::numeric_limits<int64_t>::max()};
    while (universe_.size() < 200) universe_.push_back(static_cast<int64_t>(random_()));
    TableDefinition definition{.name = "t", .dim = 1, .optimizer = Optimizer::Sgd(1), .keys = keys};
    if (seed % 2 == 1) definition.gpu_budget_bytes = 96;
    const Table table = Create(definition);

    Values initial;
    const Floats weights = WeightsOf(table, universe_);
    for (size_t i = 0; i < universe_.size(); ++i) initial[universe_[i]] = weights[i];
    const int parts = GetParam().sharding == Sharding::kRows ? GetParam().shards : 1;
    const double room = servers().Metric("embedshard_table_capacity_rows{table=\"t\"}");
    Model model(table.definition(), GetParam().shards, static_cast<int64_t>(room) / parts, initial);

    std::deque<Pending> pending;
    for (int call = 0; call < 40 && !HasFailure(); ++call) {
      SCOPED_TRACE(call);
      pending.push_back(LookUpBags(table));
      if (Below(8) == 0) {
        const Ids ids = {DrawId()};
        ExpectOutcome(table.Write(ids, {.weights = ViewOf(Floats{0.5F}, 1)}),
                      model.Write(ids[0], 0.5F));
      } else {
        // After each write, updates follow their lookups by one call more.
        const Pending& oldest = pending.front();
        ExpectOutcome(fleet().Update(oldest.saved, {{ViewOf(oldest.gradient, 1)}}),
                      model.Update(oldest.sums));
        pending.pop_front();
      }
      Floats expected;
      for (const int64_t id : universe_) expected.push_back(model.Weight(id));
      EXPECT_EQ(ValueOf(table.Ids()), model.ids());
      EXPECT_EQ(LookUp(table, {.ids = universe_}), expected);
    }
    ASSERT_OK(fleet().DropTable("t"));
  }

 private:
  static void ExpectOutcome(const absl::Status& status, bool accepted) {
    EXPECT_EQ(status.code(),
              accepted ? absl::StatusCode::kOk : absl::StatusCode::kResourceExhausted)
        << status;
  }

  uint64_t Below(uint64_t limit) { return random_() % limit; }
  // Some ids are far more frequent than others.
  int64_t DrawId() { return universe_[Below(1 + Below(universe_.size()))]; }

  // Now and then there are more ids than the table can hold, or none.
  Pending LookUpBags(const Table& table) {
    Pending batch;
    for (uint64_t bags = 1 + Below(Below(6) == 0 ? 60 : 6); bags > 0; --bags) {
      batch.gradient.push_back(static_cast<float>(Below(9)) - 4);
      for (uint64_t length = Below(4); length > 0; --length) {
        batch.sums[batch.ids.emplace_back(DrawId())] += batch.gradient.back();
      }
      batch.offsets.push_back(std::ssize(batch.ids));
    }
    const Input input{.ids = batch.ids,
                      .offsets = batch.offsets,
                      .pooling = Pooling::kSum,
                      .by_rows = Below(2) == 0};
    Floats output(batch.gradient.size());
    EXPECT_OK(fleet().Lookup({{Feature{table, input}}}, {{ViewOf(output, 1)}}, &batch.saved));
    return batch;
  }

  std::mt19937_64 random_{0};  // NOLINT(cert-*): each history has its own seed.
  Ids universe_;
};

TEST_P(KeyedModelTest, AdmissionExpiryEvictionAndRefusalFollowTheModel) {
  using enum WhenFull;
  uint64_t seed = 0;
  for (const WhenFull when_full : {kRefuse, kEvictLeastRecent, kEvictLeastFrequent}) {
    for (const int64_t admit_after : {1, 2, 3}) {
      for (const int64_t time_to_live : {0, 6}) {
        seed += 1 + (time_to_live == 0 ? 1 : 0);
        SCOPED_TRACE(absl::StrFormat("%s, admit_after %d, time_to_live %d, seed %d",
                                     NameOf(when_full), admit_after, time_to_live, seed));
        RunHistory({30, when_full, admit_after, time_to_live}, seed);
        if (HasFailure()) return;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(All, KeyedModelTest, testing::ValuesIn(TypicalArrangements()),
                         NameOfArrangement);

}  // namespace
}  // namespace embedshard
