// Long histories of tables that are larger than their shortlists, against a model that searches all
// of its rows at every step.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "server/engine/shard.h"
#include "server/storage/listing.h"
#include "tests/harness/status_matchers.h"
#include "tests/keyed/op_memory.h"
#include "tests/server/deferred_backend.h"

namespace embedshard::server {
namespace {

using harness::ValueOf;
using Ids = std::vector<int64_t>;

struct Usage {
  bool operator==(const Usage&) const = default;

  int64_t stamp = 0;
  int64_t uses = 0;
};
using Usages = std::unordered_map<int64_t, Usage>;

class Model {
 public:
  explicit Model(const Keys& keys) : keys_(keys) {}

  // The ids are distinct.
  void Update(const Ids& ids) {
    ++step_;
    for (const int64_t id : ids) {
      if (!rows.contains(id)) {
        candidates[id] = {step_, candidates[id].uses + 1};
        if (candidates[id].uses < keys_.admit_after) continue;
        candidates.erase(id);
      }
      rows[id] = {step_, rows[id].uses + 1};
    }
    Trim();
  }

  void Write(const Ids& ids) {
    for (const int64_t id : ids) rows[id].stamp = step_;
    Trim();
  }

  Usages rows;
  Usages candidates;

 private:
  void Trim() {
    Trim(rows, keys_.capacity, keys_.when_full == WhenFull::kEvictLeastFrequent);
    Trim(candidates, 65536, false);
  }

  void Trim(Usages& usages, int64_t limit, bool by_frequency) const {
    if (keys_.time_to_live != 0) {
      std::erase_if(usages, [&](auto& e) { return step_ - e.second.stamp >= keys_.time_to_live; });
    }
    if (std::ssize(usages) <= limit) return;
    struct Rank {
      int64_t uses, stamp;
      uint64_t hash;
      int64_t id;
    };
    std::vector<Rank> ranks;
    for (const auto& [id, usage] : usages) {
      const int64_t uses = usage.stamp == step_ ? INT64_MAX : by_frequency ? usage.uses : 0;
      ranks.push_back({uses, usage.stamp, kernels::Mix(id), id});
    }
    std::nth_element(ranks.begin(), ranks.end() - limit, ranks.end(), [](Rank& a, Rank& b) {
      return a.uses != b.uses     ? a.uses < b.uses
             : a.stamp != b.stamp ? a.stamp < b.stamp
                                  : a.hash < b.hash;
    });
    for (auto rank = ranks.begin(); rank != ranks.end() - limit; ++rank) usages.erase(rank->id);
  }

  Keys keys_;
  int64_t step_ = 0;
};

class EvictionTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    const std::string device = GetParam();
    if (device == "Cuda" && kernels::GpuCount() == 0) GTEST_SKIP() << "no GPU";
    std::unique_ptr<kernels::Backend> backend = std::make_unique<kernels::DeferredBackend>();
    if (device != "Deferred")
      backend = ValueOf(kernels::OpenBackend(device == "Cpu" ? "cpu" : "cuda"));
    shard_.emplace(ShardId(), std::move(backend), Limits(),
                   [](const absl::Status& failure) { ADD_FAILURE() << failure; });
  }

  void Start(const Keys& keys) {
    if (table_) {
      ASSERT_OK(shard_->Drop("t", 0, false, timing_));
    }
    table_ = ValueOf(shard_->Create({.name = "t", .dim = 1, .keys = keys}, 1, timing_))->first();
    model_.emplace(keys);
  }

  void Change(Ids ids, bool write) {
    std::ranges::sort(ids);
    ids.erase(std::ranges::unique(ids).begin(), ids.end());
    Op op{.tables = {table_}};
    const IndexView own = ValueOf(Upload(*shard_, ids, op));
    op.features = {{.ids = own}};
    const MatrixView values = ValueOf(RandomMatrix(*shard_, own.size(), 1, 1, op));
    if (write) {
      RowsOp rows{op, {{.values = values}}};
      ASSERT_OK(shard_->Write(rows, timing_));
      model_->Write(ids);
    } else {
      UpdateOp update{op, {values}, {0.1F}, {1}};
      ASSERT_OK(shard_->Update(update, timing_));
      model_->Update(ids);
    }
  }

  Usages Held(Listed listed) {
    Listing listing;
    EXPECT_OK(shard_->Hold({&table_, 1}, timing_, [&](wire::Work& work) {
      listing = ValueOf(ListIds(*table_, RosterOf(*table_, listed), 0, INT64_MAX, work.backend()));
      return absl::OkStatus();
    }));
    Usages usages;
    for (size_t i = 0; i < listing.ids.size(); ++i) {
      usages[listing.ids[i]] = {listing.stamps[i], listing.uses[i]};
    }
    return usages;
  }

  bool MatchesTheModel() {
    return Held(Listed::kRows) == model_->rows && Held(Listed::kCandidates) == model_->candidates;
  }

  // The lower ids are the more frequent.
  Ids Draw(uint64_t count, uint64_t universe) {
    Ids ids(count);
    for (int64_t& id : ids) {
      const uint64_t limit = 1 + random_() % universe;
      id = static_cast<int64_t>(random_() % limit);
    }
    return ids;
  }

  std::optional<Shard> shard_;
  std::shared_ptr<TablePartition> table_;
  std::optional<Model> model_;
  Timing timing_;
  std::mt19937_64 random_{1};  // NOLINT(cert-*): a history must repeat.
};

TEST_P(EvictionTest, TheSameRowsGoAtTheSameStepsAsInASearchOfAll) {
  using enum WhenFull;
  for (const Keys& keys : std::vector<Keys>{{600, kEvictLeastRecent},
                                            {600, kEvictLeastFrequent},
                                            {40, kEvictLeastFrequent},
                                            {600, kEvictLeastRecent, 1, 90},
                                            {400, kEvictLeastFrequent, 2, 150},
                                            {5000, kRefuse, 3, 70}}) {
    SCOPED_TRACE(absl::StrFormat("%d, %s, %d, %d", keys.capacity, NameOf(keys.when_full),
                                 keys.admit_after, keys.time_to_live));
    Start(keys);
    int listed = 0;
    for (int call = 0; call < 400; ++call) {
      // Runs of writes share a step, and now and then a batch is too large for a list.
      const uint64_t count = random_() % (random_() % 50 == 0 ? 700 : 30);
      Change(Draw(count, 3 * std::min<int64_t>(keys.capacity, 600)), /*write=*/call % 40 >= 32);
      ASSERT_TRUE(MatchesTheModel()) << "call " << call;
      listed += table_->storage().keys->shortlist(keys.when_full == kEvictLeastFrequent).ready();
    }
    EXPECT_GT(listed, 100) << "the history hardly uses a shortlist";
  }
}

TEST_P(EvictionTest, TheCountsThatWereSeenLongestAgoAreForgotten) {
  Start({.capacity = 100'000, .admit_after = 2});
  int64_t next = 0;
  for (int call = 0; call < 14; ++call) {
    Ids ids = Draw(call == 0 ? 0 : 6, 65'000);
    for (int i = 0; i < (call == 0 ? 65'530 : 30); ++i) ids.push_back(next++);
    Change(ids, /*write=*/false);
  }
  EXPECT_TRUE(MatchesTheModel());
  EXPECT_EQ(model_->candidates.size(), 65536);
}

INSTANTIATE_TEST_SUITE_P(All, EvictionTest, testing::Values("Cpu", "Deferred", "Cuda"),
                         [](const auto& device) { return device.param; });

}  // namespace
}  // namespace embedshard::server
