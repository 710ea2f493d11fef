// Calls that the user interrupts, and clients in a forked child.

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <optional>
#include <thread>

#include "tests/end_to_end/trainers.h"

namespace embedshard {
namespace {

using std::chrono::hours;
using testing::Each;

const TableDefinition& Definition() {
  static const TableDefinition definition{
      .name = "t", .rows = 1 << 20, .dim = 1, .init = Initializer::Constant(2)};
  return definition;
}

TEST(InterruptionTest, ACallToAShardThatHangsEndsWhenAsked) {
  LocalFleet servers(1);
  bool armed = false;
  int asked = 0;
  const std::thread::id caller = std::this_thread::get_id();
  const auto interrupted = [&] {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    return armed && ++asked % 3 == 0;
  };
  const FleetOptions options{.addresses = servers.addresses(),
                             .connect_timeout = hours(1),
                             .timeout = hours(1),
                             .interrupted = interrupted};
  const Table table = ValueOf(ValueOf(Fleet::Connect(options)).CreateTable(Definition()));

  servers.process(0).Freeze();
  armed = true;
  Floats row(1);
  EXPECT_FAILS(table.Lookup({Ids{0}}, ViewOf(row, 1)), kCancelled, "interrupted");
  EXPECT_EQ(asked, 3);
  EXPECT_FAILS(Fleet::Connect(options), kCancelled, "interrupted");
  const absl::Status update = table.Update({Ids{1}}, ViewOf(row, 1));
  EXPECT_FAILS(update, kCancelled, "interrupted");
  EXPECT_TRUE(MayHaveBeenApplied(update));

  servers.process(0).Signal(SIGCONT);
  armed = false;
  EXPECT_THAT(LookUp(table, {Ids{0}}), Each(2));
}

TEST(InterruptionTest, AReadOfManyPiecesEndsBetweenThem) {
  const LocalFleet servers(1, "cpu", {"--max_message_bytes=1048576"});
  bool stop = false;
  const Fleet fleet = servers.Connect({.interrupted = [&] { return stop; }});
  const Table table = ValueOf(fleet.CreateTable(Definition()));
  stop = true;
  const std::vector<int32_t> ids(1 << 17, 0);  // Several pieces.
  Floats weights(ids.size(), 0);
  EXPECT_FAILS(table.Read(ids, {.weights = ViewOf(weights, 1)}), kCancelled, "interrupted");
  EXPECT_EQ(weights.back(), 0);
}

TEST(InterruptionTest, ARankThatWaitsForOthersEndsWhenAskedAndItsPartStands) {
  const LocalFleet servers(1);  // On several, it would have had to commit too.
  const Table table = ValueOf(servers.Connect().CreateTable(Definition()));
  std::atomic<bool> stop = false;
  const std::vector<Trainer> job =
      Launch(servers, {.world_size = 2}, {"t"}, {.interrupted = [&] { return stop.load(); }});
  auto waiting = InBackground([&] { return job[0].Step(job[0].Uniform({0}, 6)).status(); });
  AwaitParts(servers, 1);
  stop = true;
  const absl::Status status = waiting.get();
  stop = false;
  EXPECT_FAILS(status, kCancelled, "interrupted");
  EXPECT_TRUE(MayHaveBeenApplied(status));
  EXPECT_EQ(job[0].writer.Skip(), status);

  ASSERT_OK(job[1].Step(Backward()));
  EXPECT_THAT(AccumulatorsOf(table, {0}), Each(9));
}

TEST(ForkTest, AChildFailsAtOnceAndCanDestroyItsHandlesWhileTheParentGoesOn) {
  const LocalFleet servers(2);
  std::optional<Table> table = ValueOf(servers.Connect().CreateTable(Definition()));
  std::vector<Trainer> job = Launch(servers, {});
  Backward part;
  part.Add(job[0].fleet, "t", {.ids = Ids{0}, .by_rows = true}, {3});

  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    Floats row(1, 1);
    int wrong = 0;
    for (const absl::Status& status : {
             table->Lookup({Ids{0}}, ViewOf(row, 1)),
             table->Lookup({.ids = Ids{0}, .by_rows = true}, ViewOf(row, 1)),
             table->Update({Ids{0}}, ViewOf(row, 1)),
             table->Read(Ids{0}, {.weights = ViewOf(row, 1)}),
             table->Write(Ids{0}, {.weights = ViewOf(row, 1)}),
             job[0].fleet.ListTables().status(),
             job[0].fleet.CreateTable(Definition()).status(),
             job[0].Step(part).status(),
             job[0].writer.Close(),
             Fleet::Connect({.addresses = servers.addresses()}).status(),
             ProbeShards({.addresses = servers.addresses()}).status(),
         }) {
      wrong += harness::Fails(status, absl::StatusCode::kFailedPrecondition, "forked") ? 0 : 1;
    }
    table.reset();
    job.clear();
    part = {};
    _exit(wrong);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  ASSERT_OK(job[0].Step(part));
  EXPECT_THAT(AccumulatorsOf(*table, {0}), Each(9));
}

}  // namespace
}  // namespace embedshard
