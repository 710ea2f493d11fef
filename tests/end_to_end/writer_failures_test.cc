// Ranks that are slow, die or come back, and shards that stop.

#include <algorithm>
#include <chrono>
#include <csignal>
#include <thread>

#include "client/session/connection.h"
#include "embedshard/v1/shard.pb.h"
#include "tests/end_to_end/trainers.h"

namespace embedshard {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;
using testing::Each;
using testing::ElementsAre;

// Two shards with one request thread each. Table "t" is 10 rows of one 0, with SGD at a rate of 1.
class WriterFailureTest : public testing::Test {
 public:
  Table Create(const std::string& name) const {
    return ValueOf(fleet.CreateTable({.name = name,
                                      .rows = 10,
                                      .dim = 1,
                                      .optimizer = Optimizer::Sgd(1),
                                      .sharding = Sharding::kRows,
                                      .init = Initializer::Constant(0)}));
  }

  absl::StatusOr<Writer> Open(WriterOptions options) const {
    if (options.id == 0) options.id = NewWriterId();
    options.tables.push_back(table);
    return Writer::Open(fleet, options);
  }

  static absl::Status StepOnAllRows(const Trainer& me) {
    return me.Step(me.Uniform(Iota(10), 1)).status();
  }
  static std::future<absl::Status> StartStep(const Trainer& me) {
    return InBackground([&] { return StepOnAllRows(me); });
  }
  Floats Weights() const { return WeightsOf(table, Iota(10)); }

  LocalFleet servers{2, "cpu", {"--request_threads=1"}};
  Fleet fleet = servers.Connect();
  Table table = Create("t");
};

TEST_F(WriterFailureTest, WaitingPartsHoldUpNeitherTheLastRankNorOtherJobs) {
  const Table other = Create("other");
  const std::vector<Trainer> job = Launch(servers, {.world_size = 8});
  std::vector<std::future<absl::Status>> waiting;
  for (int rank = 0; rank < 7; ++rank) waiting.push_back(StartStep(job[rank]));
  AwaitParts(servers, 14);
  EXPECT_FAILS(job[0].writer.Skip(), kFailedPrecondition, "another call");

  const Trainer alone = Launch(servers, {}, {"other"})[0];
  ASSERT_OK(alone.Step(alone.Uniform({0}, 1, "other")));
  EXPECT_THAT(WeightsOf(other, {0}), Each(-1));
  const Trainer named = Launch(servers, {.job = "second"})[0];
  ASSERT_OK(StepOnAllRows(named));
  EXPECT_THAT(Weights(), Each(-1));

  ASSERT_OK(StepOnAllRows(job[7]));
  for (auto& rank : waiting) EXPECT_OK(rank.get());
  EXPECT_THAT(Weights(), Each(-2));
}

TEST_F(WriterFailureTest, OneTrainerWaitsTenSecondsWithKeepaliveAtOne) {
  // The wait is also longer than a round trip's deadline.
  const std::vector<Trainer> job = Launch(servers, {.world_size = 2, .timeout = seconds(100)},
                                          {"t"}, {.timeout = seconds(8), .keepalive = seconds(1)});
  auto early = StartStep(job[0]);
  AwaitParts(servers, 2);
  std::this_thread::sleep_for(seconds(10));
  EXPECT_OK(StepOnAllRows(job[1]));
  EXPECT_OK(early.get());
  EXPECT_THAT(Weights(), Each(-1));
}

TEST_F(WriterFailureTest, RanksThatVanishAreNamedAndTheNextLaunchGoesOn) {
  std::vector<Trainer> job = Launch(servers, {.world_size = 3, .timeout = milliseconds(200)});
  const Trainer survivor = job[1];
  job.clear();
  const absl::Status status = StepOnAllRows(survivor);
  EXPECT_FAILS(status, kDeadlineExceeded, "waited 200 ms for ranks 0, 2 to take a step");
  EXPECT_FALSE(MayHaveBeenApplied(status));
  EXPECT_EQ(survivor.writer.Skip(), status);
  EXPECT_EQ(servers.Metric("embedshard_waiting_parts"), 0);
  EXPECT_THAT(Weights(), Each(0));

  Together(Launch(servers, {.world_size = 2}), [](auto& me) { EXPECT_OK(StepOnAllRows(me)); });
  EXPECT_THAT(Weights(), Each(-1));
}

TEST_F(WriterFailureTest, AnAsynchronousRankThatVanishesIsNamedByThoseItHoldsBack) {
  const std::vector<Trainer> job = Launch(
      servers,
      {.world_size = 2, .synchronous = false, .max_staleness = 1, .timeout = milliseconds(200)});
  ASSERT_OK(StepOnAllRows(job[0]));
  const absl::Status status = StepOnAllRows(job[0]);
  EXPECT_FAILS(status, kDeadlineExceeded, "for rank 1 to take a step");
  EXPECT_TRUE(MayHaveBeenApplied(status));
  EXPECT_THAT(Weights(), Each(-2));
}

TEST_F(WriterFailureTest, ARankThatClosesEarlyFailsTheOthersAtOnce) {
  const std::vector<Trainer> job = Launch(servers, {.world_size = 2});
  auto waiting = StartStep(job[0]);
  AwaitParts(servers, 2);
  ASSERT_OK(job[1].writer.Close());
  EXPECT_FAILS(waiting.get(), kFailedPrecondition, "rank 1 closed the writer");
  EXPECT_FAILS(StepOnAllRows(job[1]), kFailedPrecondition, "has been closed");
  EXPECT_OK(job[1].writer.Close());
  EXPECT_THAT(Weights(), Each(0));
}

TEST_F(WriterFailureTest, ANewLaunchClosesTheOldOneAndDropsItsParts) {
  const std::vector<Trainer> old = Launch(servers, {.world_size = 2});
  auto waiting = StartStep(old[0]);
  AwaitParts(servers, 2);
  const std::vector<Trainer> job = Launch(servers, {.world_size = 2});
  EXPECT_FAILS(waiting.get(), kFailedPrecondition, "a newer one");
  EXPECT_FAILS(StepOnAllRows(old[1]), kFailedPrecondition, "no shard applied");
  Together(job, [](auto& me) { EXPECT_OK(StepOnAllRows(me)); });
  EXPECT_THAT(Weights(), Each(-1));
}

TEST_F(WriterFailureTest, HalfAStepIsAnErrorAtEveryLaunchUntilItIsAccepted) {
  const uint64_t id = NewWriterId();
  const Trainer me{0, fleet, ValueOf(Open({.id = id, .world_size = 2}))};
  ASSERT_OK(Open({.id = id, .rank = 1, .world_size = 2}));
  auto waiting = StartStep(me);

  // Rank 1 dies between the shards: its part reaches only the first. Closing it on the second
  // spares the wait for the timeout.
  client::Transport& transport = table.state().connection->session()->transport();
  using Requests = std::array<const google::protobuf::MessageLite*, 2>;
  v1::PartRequest part;
  part.set_writer(id);
  part.set_rank(1);
  part.set_number(1);
  ASSERT_OK(transport.Ask<v1::PartResponse>({"/embedshard.v1.Shard/SendPart", seconds(60)},
                                            Requests{&part, nullptr})[0]);
  v1::CloseWriterRequest close;
  close.set_writer(id);
  close.set_rank(1);
  ASSERT_OK(transport.Ask<v1::CloseWriterResponse>(
      {"/embedshard.v1.Shard/CloseWriter", seconds(60)}, Requests{nullptr, &close})[1]);
  const absl::Status status = waiting.get();
  EXPECT_FAILS(status, kFailedPrecondition, "the update was applied on shards [0]");
  EXPECT_TRUE(MayHaveBeenApplied(status));
  EXPECT_EQ(std::ranges::count(Weights(), -0.5F), 5);

  for (int launch = 0; launch < 2; ++launch) {
    EXPECT_FAILS(Open({}), kDataLoss, "table 't': an earlier launch left half a step");
  }
  Together(Launch(servers, {.world_size = 2, .accept_half_step = true}),
           [](auto& rank) { EXPECT_OK(StepOnAllRows(rank)); });
  EXPECT_OK(Open({}));
}

TEST_F(WriterFailureTest, AnUpdateThatOneShardRefusesIsAppliedOnNone) {
  const Trainer me = Launch(servers, {})[0];
  const Backward part = me.Uniform(Iota(10), 1);
  v1::DropTableRequest drop;
  drop.mutable_table()->set_name("t");
  ASSERT_OK(table.state().connection->session()->Call<v1::DropTableResponse>("Shard/DropTable",
                                                                             {nullptr, &drop})[1]);
  const absl::Status status = me.Step(part).status();
  EXPECT_FAILS(status, kNotFound, "no such table; no shard applied the update");
  EXPECT_OK(me.writer.Skip());
}

TEST_F(WriterFailureTest, AStoppingShardTurnsIncompleteUpdatesAway) {
  const std::vector<Trainer> job = Launch(servers, {.world_size = 2});
  auto waiting = StartStep(job[0]);
  AwaitParts(servers, 2);
  for (const int shard : {0, 1}) servers.process(shard).Signal(SIGTERM);
  EXPECT_FAILS(waiting.get(), kUnavailable,
               "the shard is stopping; the outcome is unknown on shards [0, 1]");
  for (const int shard : {0, 1}) EXPECT_EQ(servers.process(shard).Wait(), 0);
}

TEST_F(WriterFailureTest, AShardThatComesBackEmptyEndsTheWriter) {
  const Trainer me = Launch(servers, {})[0];
  const Backward part = me.Uniform(Iota(10), 1);
  servers.Restart(1);
  while (!me.fleet.Shards()[1].info.ok()) std::this_thread::yield();
  const absl::Status status = me.Step(part).status();
  EXPECT_FAILS(status, kDataLoss, "has been restarted and has lost its rows");
  EXPECT_FALSE(MayHaveBeenApplied(status));
  while (!fleet.Shards()[1].info.ok()) std::this_thread::yield();
  EXPECT_FAILS(Open({}), kDataLoss, "has lost its rows");
}

TEST_F(WriterFailureTest, BadOptionsAreNamed) {
  EXPECT_FAILS(Writer::Open(fleet, {.tables = {table}}), kInvalidArgument, "want a random number");
  EXPECT_FAILS(Writer::Open(fleet, {.id = 1}), kInvalidArgument, "the number of tables is 0");
  EXPECT_FAILS(Open({.rank = 2, .world_size = 2}), kInvalidArgument, "rank is 2");
  EXPECT_FAILS(Open({.world_size = 0}), kInvalidArgument, "world_size is 0");
  EXPECT_FAILS(Open({.max_staleness = 1}), kInvalidArgument, "max_staleness");
  EXPECT_FAILS(Open({.timeout = seconds(0)}), kInvalidArgument, "timeout");
  EXPECT_FAILS(Writer::Open(servers.Connect(), {.id = 1, .tables = {table}}), kInvalidArgument,
               "another Fleet");

  ASSERT_OK(Open({.id = 5, .world_size = 2}));
  EXPECT_FAILS(Open({.id = 5, .world_size = 2}), kAlreadyExists, "rank 0 has been opened");
  EXPECT_FAILS(Open({.id = 5, .rank = 1, .world_size = 3}), kInvalidArgument, "`world_size`");
  EXPECT_OK(Open({.id = 5, .rank = 1, .world_size = 2}));

  Create("other");
  const Trainer me = Launch(servers, {})[0];
  EXPECT_FAILS(me.Step(me.Uniform({0}, 1, "other")), kInvalidArgument, "was not opened on it");
  EXPECT_OK(StepOnAllRows(me));
}

}  // namespace
}  // namespace embedshard
