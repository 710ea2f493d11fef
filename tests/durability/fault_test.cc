// Trainers count their steps in the rows of real servers, while the network and the servers fail.
// Those whose results are promised to the bit also train tables that would show a change of order.
// In the last test, EMBEDSHARD_FAULTS and EMBEDSHARD_SEED set how many faults there are, and which.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <future>
#include <iostream>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "base/status_macros.h"
#include "tests/durability/job.h"
#include "tests/durability/ordered_tables.h"
#include "tests/durability/proxy.h"

namespace embedshard {
namespace {

using std::chrono::milliseconds;

constexpr int kShards = 3;
// Trainers 0 and 1 are a synchronous job, 2 and 3 an asynchronous one, and 4 has no writer. Each
// adds 1 to its own column of the rows that it names.
constexpr int kTrainers = 5;
constexpr int kDim = 8;
// An update of all the rows is large enough for two lanes to each shard.
constexpr int64_t kRows = 75'000;
constexpr int64_t kKeys = 300;
constexpr milliseconds kTimeout(250);
constexpr std::chrono::minutes kHang(2);

// The trainers that have tables of their own, with the number of ranks from there on.
constexpr std::array kOrdered = {std::pair(0, 2), std::pair(4, 1)};

using Steps = std::array<int, kTrainers>;

int Setting(const char* name, int otherwise) {
  const char* const value = std::getenv(name);
  return value != nullptr ? std::stoi(value) : otherwise;
}

// The first ids lie one on each shard, and are in every step.
Ids IdsOf(int trainer, int step, int64_t limit) {
  if (step % 32 == 6 * trainer) return Iota(limit);
  Ids ids = Iota(kShards);
  std::minstd_rand random(1 + step * kTrainers + trainer);
  for (int i = 0; i < 8; ++i) ids.push_back(kShards + random() % (limit - kShards));
  return ids;
}

// The keyed table makes an update take two phases.
bool IsKeyed(int step) { return step % 3 == 0; }

Floats Model(const Steps& steps, bool keyed) {
  const int64_t rows = keyed ? kKeys : kRows;
  Floats values(rows * kDim);
  for (int trainer = 0; trainer < kTrainers; ++trainer) {
    for (int step = 0; step < steps[trainer]; ++step) {
      if (keyed && !IsKeyed(step)) continue;
      for (const int64_t id : IdsOf(trainer, step, rows)) ++values[id * kDim + trainer];
    }
  }
  return values;
}

// One launch of all the trainers.
class Launch {
 public:
  Launch(const FleetOptions& options, const Steps& first) : begun_(first), done_(first) {
    end_.fill(INT32_MAX);
    const std::array ids = {NewWriterId(), NewWriterId()};
    for (int trainer = 0; trainer < kTrainers; ++trainer) {
      const Fleet fleet = ValueOf(Fleet::Connect(options));
      std::vector tables = {ValueOf(fleet.OpenTable("rows")), ValueOf(fleet.OpenTable("keys"))};
      for (const auto& [owner, ranks] : kOrdered) {
        if (trainer < owner || trainer >= owner + ranks) continue;
        std::ranges::copy(OrderedTables(fleet, owner), std::back_inserter(tables));
      }
      std::optional<Writer> writer;
      if (trainer < 4) {
        writer = ValueOf(Writer::Open(fleet, {.id = ids[trainer / 2],
                                              .rank = trainer % 2,
                                              .world_size = 2,
                                              .tables = tables,
                                              .job = trainer < 2 ? "together" : "apart",
                                              .synchronous = trainer < 2,
                                              .timeout = kHang}));
      }
      trainers_.push_back(std::async(std::launch::async, [=, this] {
        absl::Status status;
        for (int step = first[trainer]; status.ok() && Begin(trainer, step); ++step) {
          status = Step(fleet, tables, writer, trainer, step);
        }
        if (writer && !status.ok()) writer->Close().IgnoreError();  // Its partner stops waiting.
        return status;
      }));
    }
  }
  ~Launch() { Stop(); }

  // The steps that have been acknowledged.
  Steps done() const {
    const std::lock_guard lock(mutex_);
    return done_;
  }
  Steps begun() const {
    const std::lock_guard lock(mutex_);
    return begun_;
  }

  // False if a trainer fails or hangs before each has taken a whole step more.
  bool Advances() {
    const Steps from = begun();
    const auto deadline = std::chrono::steady_clock::now() + kHang;
    for (int trainer = 0; trainer < kTrainers; ++trainer) {
      while (done()[trainer] <= from[trainer]) {
        if (trainers_[trainer].wait_for(milliseconds(1)) == std::future_status::ready ||
            std::chrono::steady_clock::now() > deadline) {
          return false;
        }
      }
    }
    return true;
  }

  void Stop() {
    const std::lock_guard lock(mutex_);
    end_ = begun_;
    end_[0] = end_[1] = std::max(begun_[0], begun_[1]);
  }

  std::vector<absl::Status> Join() {
    std::vector<absl::Status> results;
    for (std::future<absl::Status>& trainer : trainers_) results.push_back(trainer.get());
    return results;
  }

 private:
  bool Begin(int trainer, int step) {
    const std::lock_guard lock(mutex_);
    done_[trainer] = step;
    if (step < end_[trainer]) begun_[trainer] = step + 1;
    return step < end_[trainer];
  }

  static absl::Status Step(const Fleet& fleet, const std::vector<Table>& tables,
                           const std::optional<Writer>& writer, int trainer, int step) {
    const std::array ids = {IdsOf(trainer, step, kRows), IdsOf(trainer, step, kKeys)};
    std::array<Floats, 2> values;
    std::vector<Feature> features;
    std::vector<MatrixView> views;
    for (int i = 0; i < (IsKeyed(step) ? 2 : 1); ++i) {
      values[i].resize(ids[i].size() * kDim);
      features.push_back({tables[i], {ids[i]}});
      views.push_back(ViewOf(values[i], kDim));
    }
    std::vector<SavedFeature> saved;
    ES_RETURN_IF_ERROR(fleet.Lookup(features, views, &saved));
    for (int id = 0; id < kShards; ++id) {
      EXPECT_EQ(values[0][id * kDim + trainer], step) << "trainer " << trainer << ", id " << id;
    }
    for (Floats& gradient : values) {
      std::ranges::fill(gradient, 0);
      for (size_t at = trainer; at < gradient.size(); at += kDim) gradient[at] = -1;
    }
    std::vector<ConstMatrixView> gradients(views.begin(), views.end());
    OrderedPart ordered;
    ES_RETURN_IF_ERROR(
        ordered.Add(fleet, std::span(tables).subspan(2), trainer, step, saved, gradients));
    return writer ? writer->Step(saved, gradients, {.reduction = Reduction::kSum}).status()
                  : fleet.Update(saved, gradients);
  }

  mutable std::mutex mutex_;
  Steps begun_, done_, end_;
  std::vector<std::future<absl::Status>> trainers_;  // Last, so that they stop first.
};

class FaultTest : public testing::TestWithParam<Arrangement> {
 protected:
  void SetUp() override {
    if (GetParam().cuda && kernels::GpuCount() == 0) GTEST_SKIP() << "no GPU";
    servers_.emplace(kShards, GetParam().cuda ? "cuda:0" : "cpu", folder_.flags());
    for (int shard = 0; shard < kShards; ++shard) {
      if (shard > 0) options_.addresses += ",";
      options_.addresses += proxies_.emplace_back(servers_->address(shard)).address();
    }
    FleetOptions options = options_;
    options.timeout = std::chrono::seconds(20);
    fleet_ = ValueOf(Fleet::Connect(options));
    TableDefinition table{.name = "rows",
                          .rows = kRows,
                          .dim = kDim,
                          .optimizer = Optimizer::Sgd(1),
                          .sharding = Sharding::kRows,
                          .init = Initializer::Constant(0)};
    ASSERT_OK(fleet_->CreateTable(table));
    table.name = "keys";
    table.rows = 0;
    table.keys = Keys{.capacity = 8 * kKeys};
    ASSERT_OK(fleet_->CreateTable(table));
    for (const auto& [owner, ranks] : kOrdered) OrderedTables(*fleet_, owner);
    ASSERT_OK(fleet_->Save("auto-0"));
  }

  void Inject() {
    const int shard = static_cast<int>(random_() % kShards);
    const auto mode = static_cast<Proxy::Mode>(random_() % 6);
    const milliseconds length =
        random_() % 8 == 0 ? kTimeout * 3 / 2 : milliseconds(random_() % 20);
    ++counts_[std::array{"SIGTERM", "delayed requests", "delayed replies", "dropped requests",
                         "dropped replies", "resets"}[static_cast<int>(mode)]];
    if (mode == Proxy::Mode::kPass) return RestartCleanly(*servers_, shard);

    Proxy& proxy = *std::next(proxies_.begin(), shard);
    const int64_t hits = proxy.hits();
    proxy.set_mode(mode);
    const auto deadline = std::chrono::steady_clock::now() + kHang;
    while (proxy.hits() == hits && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(milliseconds(1));
    }
    std::this_thread::sleep_for(length);
    proxy.set_mode(Proxy::Mode::kPass);
  }

  // Injects a fault, now and then during a save.
  void Disturb(Launch& launch) {
    if (random_() % 4 != 0) return Inject();
    const std::string name = "auto-" + std::to_string(++counts_["saves"]);
    before_save_ = launch.done();
    auto saving = std::async(std::launch::async,
                             [&] { return fleet_->Save(name, {.incremental = true, .keep = 2}); });
    std::this_thread::sleep_for(milliseconds(random_() % 10));
    Inject();
    EXPECT_OK(saving.get());
    after_save_ = launch.begun();
  }

  // Returns the steps that the latest checkpoint holds.
  Steps KillAndRestore(Launch& launch) {
    ++counts_["SIGKILL"];
    servers_->Restart(static_cast<int>(random_() % kShards));
    for (const absl::Status& result : launch.Join()) {
      EXPECT_FAILS(result, kDataLoss, "restore checkpoint 'auto-");
    }
    EXPECT_OK(fleet_->Restore());
    const Floats row = WeightsOf(ValueOf(fleet_->OpenTable("rows")), {0});
    Steps steps;
    for (int trainer = 0; trainer < kTrainers; ++trainer) {
      steps[trainer] = static_cast<int>(row[trainer]);
      EXPECT_GE(steps[trainer], before_save_[trainer]);
      EXPECT_LE(steps[trainer], after_save_[trainer]);
    }
    EXPECT_EQ(steps[0], steps[1]);
    return steps;
  }

  void ExpectRows(const Steps& steps) const {
    EXPECT_TRUE(WeightsOf(ValueOf(fleet_->OpenTable("rows")), Iota(kRows)) == Model(steps, false));
    EXPECT_TRUE(WeightsOf(ValueOf(fleet_->OpenTable("keys")), Iota(kKeys)) == Model(steps, true));
  }

  const int seed_ = Setting("EMBEDSHARD_SEED", 1);
  std::mt19937 random_{static_cast<uint32_t>(seed_)};
  Scratch folder_;
  std::optional<LocalFleet> servers_;
  std::list<Proxy> proxies_;
  FleetOptions options_{.connect_timeout = kHang,
                        .timeout = kTimeout,
                        .retry_timeout = kHang,
                        .connections = 2,
                        .cpu_threads = 1};
  std::optional<Fleet> fleet_;
  Steps before_save_{}, after_save_{};
  std::map<std::string, int> counts_;
};

INSTANTIATE_TEST_SUITE_P(, FaultTest,
                         testing::Values(Arrangement{false, kShards}, Arrangement{true, kShards}),
                         NameOfArrangement);

// Its updates take one round trip, so the first reply that is lost is of one that has been applied.
Fleet ConnectUnheld(const FleetOptions& options) {
  setenv("EMBEDSHARD_HOLD_UPDATES", "0", 1);
  Fleet fleet = ValueOf(Fleet::Connect(options));
  unsetenv("EMBEDSHARD_HOLD_UPDATES");
  return fleet;
}

TEST_P(FaultTest, AnUpdateWhoseReplyIsLostIsKnownAgainAfterARestart) {
  fleet_ = ConnectUnheld(options_);
  const Table table = ValueOf(fleet_->OpenTable("rows"));
  const Table direct = ValueOf(servers_->Connect().OpenTable("rows"));
  const Floats gradient(kShards * kDim, -1);
  const Floats once(kShards * kDim, 1);
  proxies_.front().set_mode(Proxy::Mode::kDropReplies);
  auto update = std::async(std::launch::async,
                           [&] { return table.Update({Iota(kShards)}, ViewOf(gradient, kDim)); });
  while (WeightsOf(direct, Iota(kShards)) != once) {
    ASSERT_EQ(update.wait_for(milliseconds(1)), std::future_status::timeout);
  }
  RestartCleanly(*servers_, 0);
  proxies_.front().set_mode(Proxy::Mode::kPass);
  EXPECT_OK(update.get());
  EXPECT_EQ(WeightsOf(table, Iota(kShards)), once);
}

TEST_P(FaultTest, RowsThatAreLostWithAnUpdatesReplyAreFetchedAgain) {
  fleet_ = ConnectUnheld(options_);
  const Table table = ValueOf(fleet_->OpenTable("rows"));
  const Table direct = ValueOf(servers_->Connect().OpenTable("rows"));
  const Ids ids = Iota(kShards);
  const Floats gradient(kShards * kDim, -1);
  const Floats once(kShards * kDim, 1);
  const Prefetched next = ValueOf(fleet_->PrefetchExact({{{table, {ids}}}}, {{DType::kFloat32}}));
  ASSERT_OK(table.Update({ids}, ViewOf(Floats(kShards * kDim), kDim)));
  const Prefetched last = ValueOf(fleet_->PrefetchExact({{{table, {ids}}}}, {{DType::kFloat32}}));
  const auto lookups = [&] {
    return servers_->Metric(R"(embedshard_requests_total{code="OK",method="Lookup"})");
  };
  while (lookups() < 2 * kShards) std::this_thread::sleep_for(milliseconds(1));
  std::this_thread::sleep_for(milliseconds(50));  // For those replies to pass the proxy.
  proxies_.front().set_mode(Proxy::Mode::kDropReplies);
  auto update =
      std::async(std::launch::async, [&] { return table.Update({ids}, ViewOf(gradient, kDim)); });
  while (proxies_.front().hits() == 0) std::this_thread::sleep_for(milliseconds(1));
  proxies_.front().set_mode(Proxy::Mode::kPass);
  EXPECT_OK(update.get());
  for (const Prefetched& lookup : {last, next}) {
    Floats rows(kShards * kDim);
    ASSERT_OK(lookup.Finish({{ViewOf(rows, kDim)}}));
    EXPECT_EQ(rows, once);
  }
  EXPECT_EQ(WeightsOf(direct, ids), once);
}

TEST_P(FaultTest, AStagedUpdateOutlastsARestart) {
  const std::vector tables = {ValueOf(fleet_->OpenTable("rows")),
                              ValueOf(fleet_->OpenTable("keys"))};
  const Writer writer =
      ValueOf(Writer::Open(*fleet_, {.id = NewWriterId(), .tables = tables, .timeout = kHang}));
  const Ids ids = {7, 8, 9, 7, 250};
  const Ids offsets = {0, 4, 5};
  const Floats weights = {1, 2, 3, 4, 5};
  const std::vector<Feature> features = {
      {tables[0], {ids, offsets, Pooling::kMean, {}, false, false}},
      {tables[1], {ids, offsets, Pooling::kSum, weights, false, false}}};
  Floats values(2 * kDim);
  std::vector<SavedFeature> saved;
  ASSERT_OK(fleet_->Lookup(features, std::vector(2, ViewOf(values, kDim)), &saved));
  std::ranges::fill(values, -1);
  ASSERT_OK(writer.Stage(saved, std::vector<ConstMatrixView>(2, ViewOf(values, kDim)),
                         {.lr = {{"rows", 4}}, .gradient_scale = {{"keys", 2}}}));
  for (int shard = 0; shard < kShards; ++shard) RestartCleanly(*servers_, shard);
  ASSERT_OK(writer.Commit());
  for (const auto& [id, row, key] :
       {std::array{7, 2, 10}, std::array{8, 1, 4}, std::array{9, 1, 6}, std::array{250, 4, 10}}) {
    EXPECT_EQ(WeightsOf(tables[0], {id}), Floats(kDim, row));
    EXPECT_EQ(WeightsOf(tables[1], {id}), Floats(kDim, key));
  }
}

TEST_P(FaultTest, HalfAStepThatWasNotHeldIsReportedAndNotSaved) {
  FleetOptions options = options_;
  options.timeout = std::chrono::seconds(20);
  options.retry_timeout = {};
  const Fleet dying = ConnectUnheld(options);
  const Table table = ValueOf(dying.OpenTable("rows"));
  const Writer writer = ValueOf(Writer::Open(dying, {.id = NewWriterId(), .tables = {table}}));
  const Ids ids = Iota(kShards);
  Floats values(kShards * kDim);
  std::vector<SavedFeature> saved;
  ASSERT_OK(dying.Lookup({{{table, {ids}}}}, {{ViewOf(values, kDim)}}, &saved));
  proxies_.back().set_mode(Proxy::Mode::kReset);
  const absl::Status step = writer.Step(saved, {{ViewOf(std::as_const(values), kDim)}}).status();
  ASSERT_FALSE(step.ok());
  EXPECT_TRUE(MayHaveBeenApplied(step));
  RestartCleanly(*servers_, 0);

  const Fleet fleet = servers_->Connect();
  WriterOptions next{.id = NewWriterId(), .tables = {ValueOf(fleet.OpenTable("rows"))}};
  EXPECT_FAILS(Writer::Open(fleet, next), kDataLoss, "half a step");
  EXPECT_FAILS(fleet.Save("half"), kDataLoss, "half a step");
  next.id = NewWriterId();
  next.accept_half_step = true;
  EXPECT_OK(Writer::Open(fleet, next));
  EXPECT_OK(fleet.Save("accepted"));
}

TEST_P(FaultTest, NoUpdateIsRepeatedReorderedOrLostWithoutAnError) {
  constexpr int kFaultsInALaunch = 10;
  const int launches = std::max(Setting("EMBEDSHARD_FAULTS", 30) / kFaultsInALaunch, 2);
  std::cout << "seed " << seed_ << std::endl;
  Steps steps{};
  std::map<int, std::multimap<int, Snapshot>> seen;  // By owner and step.
  for (int n = 0; n < launches && !HasFailure(); ++n) {
    Launch launch(options_, steps);
    for (int fault = 0; fault < kFaultsInALaunch && !HasFailure(); ++fault) {
      Disturb(launch);
      EXPECT_TRUE(launch.Advances()) << "launch " << n << ", fault " << fault;
    }
    const bool kill = n % 2 == 1 && !HasFailure();
    if (kill) {
      steps = KillAndRestore(launch);
    } else {
      launch.Stop();
      for (const absl::Status& result : launch.Join()) EXPECT_OK(result);
      steps = launch.done();
      EXPECT_GT(servers_->Metric("embedshard_lane_requests_total"), 0);
    }
    ExpectRows(steps);
    const Snapshot snapshot = SnapshotOf(*fleet_);
    for (const auto& [owner, ranks] : kOrdered) seen[owner].emplace(steps[owner], snapshot);
  }
  for (const auto& [owner, ranks] : kOrdered) {
    ExpectAsUndisturbed(servers_->Connect(), owner, ranks, seen[owner]);
  }
  std::cout << testing::PrintToString(counts_) << ", steps " << testing::PrintToString(steps)
            << "\n";
}

}  // namespace
}  // namespace embedshard
