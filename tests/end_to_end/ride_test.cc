// The rows of an exact prefetch come back with the next step's reply, or else are fetched again.

#include <sys/resource.h>

#include <fstream>
#include <functional>

#include "base/status_macros.h"
#include "tests/end_to_end/trainers.h"

namespace embedshard {
namespace {

using testing::Each;

constexpr int64_t kRows = 6000;
constexpr int64_t kDim = 100;

double Lookups(const LocalFleet& servers) {
  return servers.Metric(R"(embedshard_requests_total{code="OK",method="Lookup"})");
}

// A row's weights count the steps that have named it.
TableDefinition Counter(const std::string& name = "t") {
  return {name, kRows, kDim, Optimizer::Sgd(1), {}, {}, {}, Initializer::Constant(0)};
}

Prefetched Ahead(const Fleet& fleet, const std::string& table = "t", int64_t rows = kRows) {
  const Ids ids = Iota(rows);
  return ValueOf(
      fleet.PrefetchExact({{{ValueOf(fleet.OpenTable(table)), {ids}}}}, {{DType::kFloat32}}));
}

Floats RowsOf(const Prefetched& lookup, std::vector<SavedFeature>* saved = nullptr,
              int64_t count = kRows) {
  Floats rows(count * kDim);
  EXPECT_OK(lookup.Finish({{ViewOf(rows, kDim)}}, saved));
  return rows;
}

class RideTest : public FleetTest {
 protected:
  // By lanes, by gRPC, and in shared memory unless the devices are the same.
  std::vector<FleetOptions> Ways() const {
    std::vector<FleetOptions> ways = {{.share_memory = false},
                                      {.share_memory = false, .lanes = false}};
    if (GetParam().cuda) ways.push_back({.share_memory = true});
    return ways;
  }

  const Ids all_ = Iota(kRows);
};

TEST_P(RideTest, EveryKindOfStepBringsTheRowsAndTheirTicket) {
  TableDefinition keyed = Counter();
  keyed.rows = 0;
  keyed.keys = Keys{.capacity = 4 * kRows};
  using Step = std::function<absl::Status(const Trainer&, const Backward&)>;
  const std::vector<std::pair<int, Step>> kinds = {
      {1, [](auto& trainer, auto& part) { return trainer.Step(part).status(); }},
      {1, [](auto& trainer,
             auto& part) { return trainer.writer.BeginStep(part.features, part.gradients()); }},
      {1,
       [](auto& trainer, auto& part) {
         ES_RETURN_IF_ERROR(trainer.Stage(part).status());
         return trainer.writer.Commit().status();
       }},
      {0, [](auto& trainer, auto& /*part*/) { return trainer.writer.Skip(); }},
      {1, [](auto& trainer, auto& part) {
         return trainer.fleet.Update(part.features, part.gradients());
       }}};
  for (const TableDefinition& definition : {Counter(), keyed}) {
    for (const FleetOptions& way : Ways()) {
      Create(definition);
      const Trainer trainer = Launch(servers(), {}, {"t"}, way)[0];
      Backward part = trainer.Uniform(all_, -1);
      int count = 0;
      for (const auto& [added, step] : kinds) {
        const double before = Lookups(servers());
        const Prefetched next = Ahead(trainer.fleet);
        ASSERT_OK(step(trainer, part));
        EXPECT_THAT(RowsOf(next, &part.features), Each(count += added));
        EXPECT_EQ(Lookups(servers()) - before, GetParam().shards);
      }
      ASSERT_OK(fleet().DropTable("t"));
    }
  }
}

TEST_P(RideTest, TheRowsHaveComeWhenTheStepReturns) {
  Create(Counter());
  const Trainer trainer = Launch(servers(), {}, {"t"}, Ways()[0])[0];
  const Backward part = trainer.Uniform({0}, -1);
  const Prefetched next = Ahead(trainer.fleet);
  ASSERT_OK(trainer.Step(part));
  EXPECT_GE(trainer.fleet.statistics().received_bytes, kRows * kDim * 4);
}

TEST_P(RideTest, EachRankGetsRowsWithThePartsOfAll) {
  Create(Counter());
  const double before = Lookups(servers());
  Together(Launch(servers(), {.world_size = 3}, {"t"}, Ways()[0]), [&](const Trainer& trainer) {
    Backward part = trainer.Uniform(all_, -1);
    for (int step = 1; step <= 4; ++step) {
      const Prefetched next = Ahead(trainer.fleet);
      ASSERT_OK(trainer.Step(part, {.reduction = Reduction::kSum}));
      EXPECT_THAT(RowsOf(next, &part.features), Each(3 * step));
    }
  });
  EXPECT_EQ(Lookups(servers()) - before, 3 * 5 * GetParam().shards);
}

TEST_P(RideTest, ALaterChangeOrNoStepAtAllHasThemFetchedAgain) {
  const Table table = Create(Counter());
  const Floats gradient(kRows * kDim, -1);
  const Prefetched first = Ahead(fleet());
  const Prefetched second = Ahead(fleet());
  for (int step = 0; step < 2; ++step) ASSERT_OK(table.Update({all_}, ViewOf(gradient, kDim)));
  EXPECT_THAT(RowsOf(first), Each(2));
  EXPECT_THAT(RowsOf(second), Each(2));
  const Prefetched unused = Ahead(fleet());
  ASSERT_OK(ValueOf(servers().Connect().OpenTable("t")).Update({all_}, ViewOf(gradient, kDim)));
  EXPECT_THAT(RowsOf(unused), Each(3));
}

TEST_P(RideTest, ALookupThatFailsLeavesTheStepAlone) {
  const Table table = Create(Counter());
  Create(Counter("gone"));
  const double before = Lookups(servers());
  const Prefetched next = Ahead(fleet(), "gone");
  while (Lookups(servers()) - before < GetParam().shards) std::this_thread::yield();
  ASSERT_OK(servers().Connect().DropTable("gone"));
  EXPECT_OK(table.Update({all_}, ViewOf(Floats(kRows * kDim, -1), kDim)));
  Floats rows(kRows * kDim);
  EXPECT_FAILS(next.Finish({{ViewOf(rows, kDim)}}), kNotFound, "table 'gone'");
  EXPECT_THAT(WeightsOf(table, all_), Each(1));
}

TEST_P(RideTest, ALookupMayLeaveAShardOut) {
  const Table table = Create(Counter());
  const double before = Lookups(servers());
  const Prefetched next = Ahead(fleet(), "t", 1);
  ASSERT_OK(table.Update({all_}, ViewOf(Floats(kRows * kDim, -1), kDim)));
  EXPECT_THAT(RowsOf(next, nullptr, 1), Each(1));
  EXPECT_EQ(Lookups(servers()) - before, 1);
}

TEST_P(RideTest, AStepThatIsStagedBesideAnEarlierPrefetchIsNotInItsRows) {
  constexpr int kSteps = 20;
  for (const int ranks : {1, 2}) {
    Create(Counter());
    const auto parts = [&] {
      return servers().Metric(R"(embedshard_requests_total{code="OK",method="SendPart"})");
    };
    const double before = parts();
    const auto train = [&](const Trainer& trainer) {
      const Feature feature{ValueOf(trainer.fleet.OpenTable("t")), {all_}};
      const Backward part = trainer.Uniform(all_, -1);
      // Each prefetch but the first is held up by the step before it, and ends after the next
      // begins.
      std::vector<Prefetched> ahead;
      for (int step = 0; step < kSteps; ++step) {
        ahead.push_back(ValueOf(trainer.fleet.Prefetch({&feature, 1}, {{DType::kFloat32}})));
        ASSERT_OK(trainer.writer.BeginStep(part.features, part.gradients()));
      }
      for (int step = 0; step < kSteps; ++step) EXPECT_THAT(RowsOf(ahead[step]), Each(step));
      ASSERT_OK(trainer.writer.Wait());
    };
    Together(Launch(servers(), {.world_size = ranks}, {"t"}, Ways()[0]), train);
    EXPECT_GT(parts() - before, kSteps * ranks * GetParam().shards);
    EXPECT_THAT(WeightsOf(ValueOf(fleet().OpenTable("t")), all_), Each(kSteps));
    ASSERT_OK(fleet().DropTable("t"));
  }
}

INSTANTIATE_TEST_SUITE_P(Fleets, RideTest,
                         testing::Values(Arrangement{false, 1}, Arrangement{false, 2},
                                         Arrangement{true, 1}, Arrangement{true, 2}),
                         NameOfArrangement);

TEST(HeldLookupTest, OneThatTheShardHasNoRoomForIsFetchedAfterTheStep) {
  const LocalFleet servers(1, "cpu", {"--max_ticket_bytes=1000"});
  const Fleet fleet = servers.Connect();
  const Table table = ValueOf(fleet.CreateTable(Counter()));
  const Prefetched next = Ahead(fleet);
  ASSERT_OK(table.Update({Iota(kRows)}, ViewOf(Floats(kRows * kDim, -1), kDim)));
  EXPECT_THAT(RowsOf(next), Each(1));
  EXPECT_EQ(Lookups(servers), 2);
}

TEST(HeldLookupTest, AStepGoesOnWhenTheClientHasNoRoomForTheRows) {
  constexpr int64_t kMany = 2'000'000;  // Whose rows take 800 MB.
  const LocalFleet servers(1);
  const Fleet fleet = servers.Connect(
      {.retry_timeout = std::chrono::seconds(2), .connections = 1, .cpu_threads = 1});
  const Table table = ValueOf(fleet.CreateTable(Counter()));
  const Floats gradient(kDim, -1);
  const Ids many(kMany, 0);
  const Feature feature{table, {.ids = many, .by_rows = false}};
  const Prefetched next = ValueOf(fleet.PrefetchExact({&feature, 1}, {{DType::kFloat32}}));
  while (Lookups(servers) < 1) std::this_thread::yield();

  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  rlimit usual{};
  getrlimit(RLIMIT_AS, &usual);
  const rlimit tight{static_cast<rlim_t>(pages * getpagesize() + (400 << 20)), usual.rlim_max};
  setrlimit(RLIMIT_AS, &tight);
  const absl::Status step = table.Update({Ids{0}}, ViewOf(gradient, kDim));
  setrlimit(RLIMIT_AS, &usual);
  EXPECT_OK(step);
  EXPECT_GT(fleet.statistics().retries, 0);
  EXPECT_THAT(WeightsOf(table, {0}), Each(1));
}

TEST(HeldLookupTest, OneThatNoStepHasFollowedIsNotKept) {
  const LocalFleet servers(1);
  const Fleet fleet = servers.Connect();
  Backward part;
  ASSERT_OK(fleet.CreateTable(Counter()));
  part.Add(fleet, "t", {Iota(kRows)}, Floats(kRows * kDim));
  const double ticket = servers.Metric("embedshard_ticket_bytes");
  RowsOf(Ahead(fleet));
  EXPECT_EQ(servers.Metric("embedshard_ticket_bytes"), 2 * ticket);
}

}  // namespace
}  // namespace embedshard
