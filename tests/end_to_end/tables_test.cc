// Connecting, the life of a table, many clients at once, and shards that fail.

#include <csignal>
#include <cstdlib>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/end_to_end/fixture.h"

namespace embedshard {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;

TableDefinition Small(const std::string& name = "t") {
  return {name, 12, 1, Optimizer::Sgd(1), {}, {}, Sharding::kRows, Initializer::Constant(0)};
}

// Takes 1 from each row of a Small table.
absl::Status Step(const Table& table) { return table.Update({Iota(12)}, ViewOf(Floats(12, 1), 1)); }

class TablesTest : public FleetTest {};

TEST_P(TablesTest, CreatingAgainAttachesAndADifferenceIsNamed) {
  ASSERT_OK(Step(Create(Small())));
  TableDefinition definition = Small();
  definition.sharding = Sharding::kAuto;
  EXPECT_THAT(WeightsOf(ValueOf(fleet().CreateTable(definition)), Iota(12)), Each(-1));
  EXPECT_EQ(ValueOf(fleet().OpenTable("t")).definition().sharding, GetParam().sharding);
  definition.optimizer.lr = 0.5F;
  EXPECT_EQ(ValueOf(fleet().CreateTable(definition)).definition().optimizer.lr, 0.5F);
  EXPECT_EQ(ValueOf(fleet().OpenTable("t")).definition().optimizer.lr, 1);
  definition.seed = 5;
  EXPECT_FAILS(fleet().CreateTable(definition), kAlreadyExists, "seed 0, not 5");
  EXPECT_THAT(WeightsOf(ValueOf(fleet().OpenTable("t")), Iota(12)), Each(-1));
}

TEST_P(TablesTest, ClientsThatCreateAndTrainAtOnceLoseNoUpdate) {
  TableDefinition definition = Small();
  definition.sharding = GetParam().sharding;
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < 8; ++i) {
      // Half of the threads share one client.
      threads.emplace_back([&, client = i % 2 == 0 ? fleet() : servers().Connect()] {
        const absl::StatusOr<Table> table = client.CreateTable(definition);
        ASSERT_OK(table);
        Floats rows(12);
        for (int step = 1; step <= 25; ++step) {
          ASSERT_OK(Step(*table));
          ASSERT_OK(table->Lookup({.ids = Iota(12), .by_rows = step % 2 == 0}, ViewOf(rows, 1)));
          EXPECT_THAT(rows, Each(testing::Le(-step)));
        }
      });
    }
  }
  EXPECT_THAT(WeightsOf(ValueOf(fleet().OpenTable("t")), Iota(12)), Each(-200));
  EXPECT_THAT(ValueOf(fleet().ListTables()).at(0).steps, Each(200));
}

TEST_P(TablesTest, OfRivalDefinitionsExactlyOneWins) {
  std::vector<absl::Status> results(4);
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([&, i] {
        results[i] =
            fleet().CreateTable({"t", 12, i + 1, {}, {}, {}, GetParam().sharding}).status();
      });
    }
  }
  const int64_t winner = ValueOf(fleet().OpenTable("t")).definition().dim - 1;
  for (int i = 0; i < 4; ++i) {
    EXPECT_EQ(results[i].code(),
              i == winner ? absl::StatusCode::kOk : absl::StatusCode::kAlreadyExists);
  }
}

TEST_P(TablesTest, AHandleToADroppedTableNeverReachesItsSuccessor) {
  const Table stale = Create(Small());
  ASSERT_OK(fleet().DropTable("t"));
  EXPECT_FAILS(fleet().DropTable("t"), kNotFound, "table 't'");
  EXPECT_FAILS(fleet().OpenTable("t"), kNotFound, "table 't'");
  const Table fresh = Create(Small());

  Floats values(1, 1);
  const Ids ids = {3};
  const absl::Status status = Step(stale);
  EXPECT_FAILS(status, kNotFound, "no shard applied the update");
  EXPECT_FALSE(MayHaveBeenApplied(status));
  EXPECT_FAILS(stale.Lookup({ids}, ViewOf(values, 1)), kNotFound, "it was dropped");
  EXPECT_FAILS(stale.Read(ids, {ViewOf(values, 1)}), kNotFound, "it was dropped");
  EXPECT_FAILS(stale.Write(ids, {ViewOf(values, 1)}), kNotFound, "it was dropped");
  EXPECT_FAILS(fleet().Update(std::vector<Feature>{{fresh, {ids}}, {stale, {ids}}},
                              std::vector<ConstMatrixView>(2, ViewOf(values, 1))),
               kNotFound, "was dropped");
  EXPECT_THAT(WeightsOf(fresh, Iota(12)), Each(0));
}

TEST_P(TablesTest, ATableThatDoesNotFitIsRefusedAndLeavesNoPart) {
  // 32 TiB on the last shard. The shards before it succeed, as they hold none of it.
  TableDefinition huge{"huge", int64_t{1} << 31, 4096, Optimizer::Sgd(), {}, {}, Sharding::kTable};
  const int shards = GetParam().shards;
  while (kernels::OwnerOfTable(huge.name, shards) != shards - 1) huge.name += 'r';
  const absl::StatusOr<Table> table = fleet().CreateTable(huge);
  EXPECT_FAILS(table, kResourceExhausted, "35184372088832");
  EXPECT_FAILS(table, kResourceExhausted, "free");
  EXPECT_THAT(ValueOf(fleet().ListTables()), IsEmpty());
  EXPECT_OK(Step(Create(Small(huge.name))));
}

TEST_P(TablesTest, MetricsAgreeWithWhatWasSent) {
  const Table table = Create({.name = "counted", .rows = 12, .dim = 4, .padding_id = 0});
  const std::string updates = R"(embedshard_requests_total{code="OK",method="SendPart"})";
  const double before = servers().Metric(updates);
  const Ids ids = {0, 1, 1, 5, 7};
  const Input input{.ids = ids, .by_rows = false};
  const Floats rows = LookUp(table, input);
  ASSERT_OK(table.Update(input, ViewOf(rows, 4)));
  ASSERT_OK(table.Update(input, ViewOf(rows, 4)));

  const int round_trips = GetParam().shards == 1 ? 2 : 4;
  EXPECT_EQ(servers().Metric(updates) - before, round_trips * GetParam().shards);
  EXPECT_EQ(servers().Metric(R"(embedshard_ids_total{table="counted",method="Lookup"})"), 5);
  EXPECT_EQ(servers().Metric(R"(embedshard_ids_total{table="counted",method="Update"})"), 10);
  EXPECT_EQ(servers().Metric(R"(embedshard_rows_updated_total{table="counted"})"), 6);
  EXPECT_EQ(servers().Metric(R"(embedshard_table_memory_bytes{table="counted",kind="weights"})"),
            192);
  EXPECT_EQ(servers().Metric(R"(embedshard_table_memory_bytes{table="counted",kind="optimizer"})"),
            48);
  EXPECT_GE(servers().Metric(R"(embedshard_received_bytes_total{method="SendPart"})"), 160);
  EXPECT_GE(servers().Metric(R"(embedshard_sent_bytes_total{method="Lookup"})"), 80);
  EXPECT_GE(
      servers().Metric(
          R"(embedshard_request_stage_duration_seconds_count{method="SendPart",stage="kernel"})"),
      2);
  EXPECT_GT(servers().Metric("embedshard_staging_memory_bytes"), 0);
  EXPECT_GT(servers().Metric("embedshard_device_free_memory_bytes"), 0);

  ASSERT_OK(fleet().DropTable("counted"));
  EXPECT_THAT(servers().Scrape(0), testing::Not(testing::HasSubstr("\"counted\"")));
}

TEST_P(TablesTest, MisshapenArgumentsAreRefused) {
  const Table table = Create({"t", 12, 2});
  const Ids ids = {1, 2};
  const Ids offsets = {0, 1, 2};
  Floats values(4);
  const MatrixView view = ViewOf(values, 2);
  const auto refused = [](const absl::Status& status, const char* text) {
    EXPECT_FAILS(status, kInvalidArgument, text);
  };
  refused(table.Lookup({ids}, ViewOf(values, 4)), "the output is 1 x 4, want 2 x 2");
  refused(table.Lookup({ids}, {values.data(), {}, 2, 2, 1, 2}), "the output has strides 1 and 2");
  refused(table.Lookup({ids}, {nullptr, {}, 2, 2}), "the output is at address 0");
  refused(table.Lookup({ids, offsets}, view), "got offsets but no pooling");
  refused(table.Lookup({ids, {}, Pooling::kSum}, view), "got no offsets");
  refused(table.Lookup({ids, offsets, Pooling::kMean, Floats(2)}, view), "need sum pooling");
  refused(table.Lookup({ids, offsets, Pooling::kSum, Floats(3)}, view), "got 3 per_sample_weights");
  refused(table.Lookup({ids, offsets, Pooling::kMax, {}, true}, view), "scale_grad_by_freq");
  refused(table.Read(ids, {MatrixView{values.data(), {}, 2, 2, 0}}), "do not overlap");
  refused(table.Update({ids}, view, -1), "table 't': lr is -1");

  const std::vector<Feature> features = {{table, {ids, offsets, Pooling::kSum}}};
  const std::vector<ConstMatrixView> gradients = {view};
  refused(fleet().Lookup(features, {}), "got 0 outputs");
  refused(fleet().Update(features, gradients, {{{"typo", 1}}}), "table 'typo'");
  refused(servers().Connect().Update(features, gradients), "another Fleet");
  refused(fleet().Update(std::vector<SavedFeature>(1), gradients), "not from a lookup");
  std::vector<SavedFeature> saved;
  ASSERT_OK(fleet().Lookup(features, std::vector{view}, &saved));
  refused(fleet().PerSampleWeightGradients(saved[0], view, values), "by_rows");
  EXPECT_THAT(ValueOf(fleet().ListTables()).at(0).steps, Each(0));
}

INSTANTIATE_TEST_SUITE_P(Fleets, TablesTest, testing::ValuesIn(TypicalArrangements()),
                         NameOfArrangement);

TEST(ConnectTest, AddressesMayComeInAnyOrderAndFromTheEnvironment) {
  const LocalFleet& servers = LocalFleet::Shared(2);
  setenv("EMBEDSHARD_ADDRESSES", absl::StrCat(servers.address(1), ", ", servers.address(0)).c_str(),
         1);
  const absl::StatusOr<Fleet> fleet = Fleet::Connect();
  unsetenv("EMBEDSHARD_ADDRESSES");
  ASSERT_OK(fleet);
  EXPECT_THAT(fleet->addresses(), ElementsAre(servers.address(0), servers.address(1)));
  EXPECT_OK(Step(ValueOf(fleet->CreateTable(Small()))));
  EXPECT_FAILS(Fleet::Connect(), kInvalidArgument, "EMBEDSHARD_ADDRESSES");
}

TEST(ConnectTest, AListThatIsNotOneWholeFleetIsRefused) {
  LocalFleet servers(2);
  const std::string& first = servers.address(0);
  EXPECT_FAILS(Fleet::Connect({first}), kInvalidArgument, "shard 1 is missing");
  EXPECT_FAILS(Fleet::Connect({absl::StrCat(first, ",", first)}), kInvalidArgument,
               "shard 0 twice");
  EXPECT_FAILS(Fleet::Connect({absl::StrCat(first, ",7470")}), kInvalidArgument, "want host:port");
  servers.process(1).Freeze();
  EXPECT_FAILS(Fleet::Connect({.addresses = servers.addresses(),
                               .connect_timeout = std::chrono::milliseconds(300)}),
               kUnavailable, "no shard answered at");
}

TEST(FailureTest, AShardThatComesBackEmptyIsNeverRefilledOnceTrained) {
  LocalFleet servers(2);
  const Fleet fleet = servers.Connect();
  const Table trained = ValueOf(fleet.CreateTable(Small("trained")));
  const Table written = ValueOf(fleet.CreateTable(Small("written")));
  ASSERT_OK(fleet.CreateTable(Small("unchanged")));
  ASSERT_OK(Step(trained));
  const Ids on_shard_1 = {kernels::Placement{2}.IdOf(1, 0)};
  ASSERT_OK(written.Write(on_shard_1, {ViewOf(Floats{5}, 1)}));

  servers.process(1).Signal(SIGKILL);
  servers.process(1).Wait();
  const absl::Status status = Step(trained);
  EXPECT_FAILS(status, kUnavailable, "no shard applied the update");
  EXPECT_FALSE(MayHaveBeenApplied(status));

  servers.Restart(1);
  EXPECT_NE(Step(trained), absl::OkStatus());
  const Fleet again = servers.Connect();
  EXPECT_FAILS(again.CreateTable(Small("trained")), kDataLoss, "shard 1");
  EXPECT_FAILS(again.OpenTable("trained"), kDataLoss, "shard 1");
  EXPECT_FAILS(again.CreateTable(Small("written")), kDataLoss, "shard 1");
  EXPECT_THAT(ValueOf(again.ListTables()).at(0).steps, ElementsAre(1, -1));

  EXPECT_FAILS(again.OpenTable("unchanged"), kNotFound, "shard 1");
  EXPECT_OK(Step(ValueOf(again.CreateTable(Small("unchanged")))));
  ASSERT_OK(again.DropTable("trained"));
  EXPECT_OK(Step(ValueOf(again.CreateTable(Small("trained")))));
}

TEST(FailureTest, AShardThatHangsFailsTheCallAtItsDeadline) {
  for (const int shards : {1, 2}) {  // Several only hold an update until all have answered.
    LocalFleet servers(shards);
    ASSERT_OK(servers.Connect().CreateTable(Small()));
    const Table table =
        ValueOf(servers.Connect({.timeout = std::chrono::seconds(2)}).OpenTable("t"));
    ASSERT_OK(Step(table));
    servers.process(0).Freeze();
    const absl::Status status = Step(table);
    EXPECT_FAILS(status, kDeadlineExceeded,
                 shards == 1 ? "the outcome is unknown on shards [0" : "no shard applied");
    EXPECT_EQ(MayHaveBeenApplied(status), shards == 1);
  }
}

TEST(FailureTest, AnUpdateTooLargeForOneShardReachesNone) {
  const LocalFleet servers(2, "cpu", {"--max_message_bytes=1048576"});
  const Fleet fleet = servers.Connect();
  const Table table = ValueOf(fleet.CreateTable({"t", 2000, 1024, {}, {}, {}, Sharding::kRows}));
  Ids ids(300, 0);
  ids.push_back(1);
  const Input input{.ids = ids, .by_rows = false};
  Floats values(ids.size() * 1024, 1);
  const absl::Status status = table.Update(input, ViewOf(values, 1024));
  EXPECT_FAILS(status, kResourceExhausted, "--max_message_bytes");
  EXPECT_FALSE(MayHaveBeenApplied(status));
  EXPECT_THAT(ValueOf(fleet.ListTables()).at(0).steps, Each(0));
  EXPECT_FAILS(table.Lookup(input, ViewOf(values, 1024)), kResourceExhausted,
               "would be at least 1228800 bytes");

  // Reads and writes go in pieces that fit.
  const Floats rows(size_t{2000} * 1024, 3);
  ASSERT_OK(table.Write(Iota(2000), {ViewOf(rows, 1024)}));
  EXPECT_TRUE(WeightsOf(table, Iota(2000)) == rows);
}

}  // namespace
}  // namespace embedshard
