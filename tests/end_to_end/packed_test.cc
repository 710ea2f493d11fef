// Packed batches from C++, on a shard in this process and on those in others.

#include <array>
#include <chrono>
#include <cmath>
#include <csignal>
#include <optional>

#include "embedshard/in_process.h"
#include "tests/end_to_end/trainers.h"
#include "tests/harness/scratch.h"

namespace embedshard {
namespace {

using testing::Each;
using testing::ElementsAre;

// Large enough for shared buffers, and for an early sort.
constexpr int64_t kBags = 9000;

// Two tables of ones, of dims 3 and 2, whose bag i has the id i alone.
struct Model {
  explicit Model(const Fleet& connection) : fleet(connection) {}

  Table Ones(const std::string& name, int64_t dim) const {
    return ValueOf(fleet.CreateTable(
        {name, kBags, dim, Optimizer::Sgd(1), {}, {}, {}, Initializer::Constant(1)}));
  }

  Writer Open(WriterOptions options = {.id = NewWriterId()}) const {
    options.tables = {a, b};
    return ValueOf(Writer::Open(fleet, options));
  }

  // Fills `output`.
  std::vector<SavedFeature> Forward() {
    Ids ids = Iota(kBags);
    ids.insert(ids.end(), all.begin(), all.end());
    const PackedBatch batch = ValueOf(fleet.Pack(packing, {ids, Iota((2 * kBags) + 1)}));
    std::ranges::fill(ids, -1);
    std::vector<SavedFeature> saved;
    EXPECT_OK(fleet.LookupPacked({&batch, 1}, std::array{ViewOf(output, 5)}, &saved));
    return saved;
  }

  // All ones, with gaps between the rows.
  std::array<ConstMatrixView, 1> gradient() const {
    return {{{ones.data(), DType::kFloat32, kBags, 5, /*row_stride=*/7}}};
  }

  void ExpectRows(float first, float second) const {
    EXPECT_THAT(WeightsOf(a, all), Each(first));
    EXPECT_THAT(WeightsOf(b, all), Each(second));
  }

  const Fleet fleet;
  const Table a = Ones("a", 3);
  const Table b = Ones("b", 2);
  const Packing packing = ValueOf(Packing::Make(std::array<PackedFeature, 2>{{{a, 1}, {b, 0}}}, 2));
  const Ids all = Iota(kBags);
  const Floats ones = Floats(kBags * 7, 1);
  Floats output = Floats(kBags * 5, NAN);
};

struct Way {
  const char* name;
  int shards;  // 0: one in this process.
  bool share_memory;
  const char* device = "cpu";
};

class PackedTest : public testing::TestWithParam<Way> {
 protected:
  void SetUp() override {
    const Way& way = GetParam();
    if (way.device != std::string("cpu") && kernels::GpuCount() == 0) GTEST_SKIP() << "no GPU";
    if (way.shards == 0) {
      own_ = ValueOf(InProcessShard::Start({.device = way.device}));
    } else {
      servers_.emplace(way.shards, way.device, std::vector<std::string>{"--share_memory"});
    }
  }

  Fleet Connect() const {
    return ValueOf(Fleet::Connect({.addresses = own_ ? own_->address() : servers_->addresses(),
                                   .share_memory = GetParam().share_memory}));
  }

 private:
  std::optional<InProcessShard> own_;
  std::optional<LocalFleet> servers_;
};

TEST(InProcessPackedTest, ABatchIsCheckedAgainIfARestoreHasMadeItsTableSmaller) {
  const harness::Scratch folder;
  const InProcessShard shard =
      ValueOf(InProcessShard::Start({.device = "cpu", .checkpoint_dir = folder.path()}));
  Model model(ValueOf(Fleet::Connect({.addresses = shard.address()})));
  ASSERT_OK(model.fleet.Save("small"));
  ASSERT_OK(model.a.Alter({.rows = kBags + 1}));
  const PackedBatch batch = ValueOf(model.fleet.Pack(model.packing, {Ids{0, kBags}, Iota(3)}));
  const std::array output{MatrixView{model.output.data(), DType::kFloat32, 1, 5}};
  ASSERT_OK(model.fleet.LookupPacked({&batch, 1}, output));
  ASSERT_OK(model.fleet.Restore("small"));
  EXPECT_THAT(std::string(model.fleet.LookupPacked({&batch, 1}, output).message()),
              testing::HasSubstr("table 'a'"));
}

TEST_P(PackedTest, EachKindOfUpdateTakesAPackedBatch) {
  Model model(Connect());
  const Writer writer = model.Open();
  EXPECT_EQ(model.packing.width(), 5);
  ASSERT_OK(writer.Step(model.Forward(), model.gradient(), {.lr_by_place = {1, 2}}));
  model.ExpectRows(0, -1);
  ASSERT_OK(writer.BeginStep(model.Forward(), model.gradient(), {.gradient_scale = {{"a", 3}}}));
  const StepResult staged = ValueOf(writer.Stage(model.Forward(), model.gradient()));
  EXPECT_THAT(std::span(model.output).first(5), ElementsAre(-3, -3, -3, -2, -2));
  EXPECT_EQ(staged.squared_norms.at("b"), 2 * kBags);
  ASSERT_OK(writer.Commit({.lr = {{"b", 4}}}));
  const std::vector<SavedFeature> saved = model.Forward();
  for (int use = 0; use < 2; ++use) ASSERT_OK(model.fleet.Update(saved, model.gradient()));
  model.ExpectRows(-6, -8);
  if (GetParam().share_memory) {
    EXPECT_EQ(model.fleet.statistics().sent_bytes, 0);
  }
}

TEST_P(PackedTest, RanksMakeOneUpdateOfTheirBatches) {
  const uint64_t id = NewWriterId();
  const auto train = [&](int rank) {
    Model model(Connect());
    const Writer writer = model.Open({.id = id, .rank = rank, .world_size = 2});
    for (int step = 0; step < 3; ++step) {
      EXPECT_OK(writer.Step(model.Forward(), model.gradient(), {.reduction = Reduction::kSum}));
    }
    model.ExpectRows(-5, -5);
  };
  auto other = InBackground([&] { train(1); });
  train(0);
  other.get();
}

TEST_P(PackedTest, ABadGradientIsRefusedAndChangesNoRow) {
  Model model(Connect());
  const Writer writer = model.Open();
  Floats values(kBags * 5, 1);
  values.back() = NAN;
  const std::array<ConstMatrixView, 1> bad = {ViewOf(values, 5)};
  EXPECT_FAILS(writer.Step(model.Forward(), bad), kInvalidArgument, "table 'b'");
  EXPECT_TRUE(ValueOf(writer.Step(model.Forward(), bad, {.skip_non_finite = true})).skipped);
  EXPECT_FAILS(writer.Step(model.Forward(), std::array<ConstMatrixView, 1>{ViewOf(values, 3)}),
               kInvalidArgument, "the packed gradient");
  EXPECT_FAILS(writer.Step(model.Forward(), model.gradient(), {.lr_by_place = {1}}),
               kInvalidArgument, "each of 2 tables");
  model.ExpectRows(1, 1);
  // Even a caller who vouches for it spoils no row.
  writer.Step(model.Forward(), bad, {.known_finite = true}).IgnoreError();
  EXPECT_THAT(WeightsOf(model.b, {kBags - 1}), Each(1));
}

TEST_P(PackedTest, AnExactPrefetchHasTheStepThatFollowedIt) {
  Model model(Connect());
  const PackedBatch batch = ValueOf(model.fleet.Pack(model.packing, {Ids{4, 5}, Ids{0, 1, 2}}));
  const Prefetched exact = ValueOf(model.fleet.PrefetchPacked(batch, DType::kFloat32, true));
  const Prefetched stale = ValueOf(model.fleet.PrefetchPacked(batch, DType::kFloat32, false));
  ASSERT_OK(model.Open().Step(model.Forward(), model.gradient()));
  Floats row(5, NAN);
  ASSERT_OK(exact.Finish(std::array{ViewOf(row, 5)}));
  EXPECT_THAT(row, Each(0));
  ASSERT_OK(stale.Finish(std::array{ViewOf(row, 5)}));
  EXPECT_THAT(row, Each(1));
}

INSTANTIATE_TEST_SUITE_P(Ways, PackedTest,
                         testing::Values(Way{"InProcess", 0, true}, Way{"SameHost", 1, true},
                                         Way{"TwoShards", 2, true}, Way{"Tcp", 1, false},
                                         Way{"CudaInProcess", 0, true, "cuda:0"},
                                         Way{"CudaSameHost", 1, true, "cuda:0"}),
                         [](const auto& info) { return info.param.name; });

TEST(PackedFaultTest, AStepWhoseShardStallsPastTheTimeoutIsAppliedOnce) {
  LocalFleet servers(1, "cpu", {"--share_memory"});
  Model model(servers.Connect(
      {.timeout = std::chrono::milliseconds(200), .retry_timeout = std::chrono::minutes(1)}));
  const Writer writer =
      model.Open({.id = NewWriterId(), .timeout = std::chrono::milliseconds(100)});
  for (int step = 1; step <= 2; ++step) {
    const std::vector<SavedFeature> saved = model.Forward();
    const int64_t retries = model.fleet.statistics().retries;
    servers.process(0).Freeze();
    auto stepping = InBackground([&] { return writer.Step(saved, model.gradient()); });
    EXPECT_EQ(stepping.wait_for(std::chrono::seconds(1)), std::future_status::timeout);
    servers.process(0).Signal(SIGCONT);
    ASSERT_OK(stepping.get());
    EXPECT_GT(model.fleet.statistics().retries, retries);
    model.ExpectRows(static_cast<float>(1 - step), static_cast<float>(1 - step));
  }
}

TEST(PackedFaultTest, TrainingGoesOnThroughACleanRestartAtEachPointOfAStep) {
  const harness::Scratch folder;
  LocalFleet servers(1, "cpu", {"--share_memory", "--checkpoint_dir=" + folder.path()});
  Model model(servers.Connect({.retry_timeout = std::chrono::minutes(1)}));
  const Writer writer = model.Open();
  const auto restart = [&] {
    servers.process(0).Signal(SIGTERM);
    servers.process(0).Wait();
    servers.Restart(0);
  };
  ASSERT_OK(writer.Stage(model.Forward(), model.gradient()));
  restart();
  ASSERT_OK(writer.Commit());
  const std::vector<SavedFeature> saved = model.Forward();  // The shard has forgotten the packing.
  restart();
  ASSERT_OK(writer.Step(saved, model.gradient(), {.lr_by_place = {1, 2}}));  // And now the ticket.
  model.ExpectRows(-1, -2);
}

TEST(InProcessTest, AStepWaitsOutASaveAndAStagedOneOutlastsTheCallersGradient) {
  const harness::Scratch folder;
  const InProcessShard shard =
      ValueOf(InProcessShard::Start({.device = "cpu", .checkpoint_dir = folder.path()}));
  Model model(ValueOf(Fleet::Connect({.addresses = shard.address()})));
  const Writer writer = model.Open();
  auto saving = InBackground([&] {
    for (int save = 0; save < 5; ++save) EXPECT_OK(model.fleet.Save("latest"));
  });
  float rows = 1;
  for (; saving.wait_for(std::chrono::seconds(0)) != std::future_status::ready; rows -= 2) {
    ASSERT_OK(writer.Step(model.Forward(), model.gradient()));
    Floats values(kBags * 5, 1);
    ASSERT_OK(writer.Stage(model.Forward(), std::array<ConstMatrixView, 1>{ViewOf(values, 5)}));
    std::ranges::fill(values, NAN);
    ASSERT_OK(writer.Commit());
  }
  model.ExpectRows(rows, rows);
  const auto steps = static_cast<float>(ValueOf(model.fleet.Restore("latest")).steps.at("a"));
  model.ExpectRows(1 - steps, 1 - steps);
  EXPECT_OK(shard.Stop());
}

}  // namespace
}  // namespace embedshard
