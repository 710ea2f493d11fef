// However a step travels, its result is the same.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <random>
#include <thread>

#include "tests/end_to_end/trainers.h"

namespace embedshard {
namespace {

using testing::Each;

constexpr int64_t kRows = 6000;
constexpr int64_t kDim = 100;
constexpr int64_t kBytes = kRows * kDim * 4;

class WireTest : public FleetTest {
 protected:
  // Each step of gradient g takes g from a row.
  Table Zeros(const std::string& name = "t") const {
    return Create({name, kRows, kDim, Optimizer::Sgd(1), {}, {}, {}, Initializer::Constant(0)});
  }

  // Returns the weights after three steps of random bags, whose outputs are their gradients.
  Floats Train(const FleetOptions& options, std::optional<bool> by_rows = false) {
    Reconnect(options);
    const Table table = Create({.name = "trained", .rows = kRows, .dim = kDim});
    std::mt19937 random(1);
    Ids ids(2 * kRows);
    Ids offsets = Iota(kRows + 1);
    for (int64_t& offset : offsets) offset *= 2;
    Floats values(kRows * kDim);
    for (int step = 0; step < 3; ++step) {
      for (int64_t& id : ids) id = static_cast<int64_t>(random() % kRows);
      const Feature feature{table, {ids, offsets, Pooling::kMean, {}, false, by_rows}};
      const MatrixView view = ViewOf(values, kDim);
      std::vector<SavedFeature> saved;
      EXPECT_OK(fleet().Lookup({&feature, 1}, {&view, 1}, &saved));
      EXPECT_OK(fleet().Update(saved, std::array<ConstMatrixView, 1>{view}));
    }
    moved_ = fleet().statistics();
    Floats weights = WeightsOf(table, Iota(kRows));
    EXPECT_OK(fleet().DropTable("trained"));
    return weights;
  }

  // Looks up every row, for a step with a gradient of `value`.
  Backward All(float value) const {
    Backward part;
    return part.Add(fleet(), "t", {.ids = all_, .by_rows = false}, Floats(kRows * kDim, value));
  }

  Statistics moved_;
  const Ids all_ = Iota(kRows);
};

float LargestDifference(const Floats& a, const Floats& b) {
  float largest = 0;
  for (size_t i = 0; i < a.size(); ++i) largest = std::max(largest, std::abs(a[i] - b[i]));
  return largest;
}

TEST_P(WireTest, LanesAndSharedMemoryChangeNoBit) {
  const Floats expected = Train({.connections = 1, .share_memory = false});
  EXPECT_TRUE(Train({.connections = 5, .share_memory = false}) == expected);
  EXPECT_TRUE(Train({.share_memory = false, .lanes = false}) == expected);
  EXPECT_EQ(moved_.shared_bytes, 0);
  EXPECT_TRUE(Train({.share_memory = true}) == expected);
  EXPECT_GE(moved_.shared_bytes, 6 * kBytes);
}

TEST_P(WireTest, ValuesAreRoundedOnlyOnRequestAndThenTakeHalfTheBytes) {
  const Floats expected = Train({.share_memory = false});
  const int64_t received = moved_.received_bytes;
  EXPECT_LT(LargestDifference(Train({.share_memory = false}, true), expected), 1e-6);
  const float error =
      LargestDifference(Train({.wire_dtype = DType::kBFloat16, .share_memory = false}), expected);
  EXPECT_GT(error, 1e-6);
  EXPECT_LT(error, 2e-3);
  EXPECT_NEAR(moved_.received_bytes * 2, received, 8192);
}

TEST_P(WireTest, RepeatedIdsGoByRowsAndLongBagsArePooled) {
  const Table table = Zeros();
  LookUp(table, {Ids(kRows, 7)});
  EXPECT_LT(fleet().statistics().received_bytes, 4096);
  LookUp(table, {all_, Ids{0, kRows}, Pooling::kSum});
  EXPECT_LT(fleet().statistics().received_bytes, 8192);
}

TEST_P(WireTest, IdsCrossOnceAndNarrowAndASpentTicketIsNotNeeded) {
  const Table table = Zeros();
  const Ids offsets = {0, kRows};
  Backward part;
  part.Add(fleet(), "t", {all_, offsets, Pooling::kSum}, Floats(kDim, 1));
  const int64_t sent = fleet().statistics().sent_bytes;
  EXPECT_NEAR(sent, 4 * kRows, 4096);
  ASSERT_OK(fleet().Update(part.features, part.gradients()));
  EXPECT_LT(fleet().statistics().sent_bytes - sent, 4096);
  ASSERT_OK(fleet().Update(part.features, part.gradients()));
  EXPECT_THAT(WeightsOf(table, all_), Each(-2));
}

TEST_P(WireTest, ALookupSeesTheStepThatWasBegunAndAPrefetchOnlyEarlierOnes) {
  const Table table = Zeros();
  const Writer writer = ValueOf(Writer::Open(fleet(), {.id = NewWriterId(), .tables = {table}}));
  const Feature feature{table, {all_}};
  Floats rows(kRows * kDim);
  for (int step = 0; step < 3; ++step) {
    Backward part = All(1);
    const Prefetched early = ValueOf(fleet().Prefetch({&feature, 1}, std::array{DType::kFloat32}));
    ASSERT_OK(writer.BeginStep(part.features, part.gradients()));
    std::ranges::fill(part.values[0], NAN);
    EXPECT_THAT(LookUp(table, {all_}), Each(-step - 1));
    ASSERT_OK(early.Finish(std::array{ViewOf(rows, kDim)}));
    EXPECT_THAT(rows, Each(-step));
  }
  EXPECT_OK(writer.Wait());
}

TEST_P(WireTest, TheFailureOfAStepThatWasBegunIsReturnedOnce) {
  const Table table = Zeros();
  const Table other = Zeros("other");
  const Writer writer =
      ValueOf(Writer::Open(fleet(), {.id = NewWriterId(), .tables = {table, other}}));
  const Backward part = All(1);
  ASSERT_OK(fleet().DropTable("t"));
  ASSERT_OK(writer.BeginStep(part.features, part.gradients()));
  Floats row(kDim);
  EXPECT_FAILS(other.Lookup({Ids{0}}, ViewOf(row, kDim)), kNotFound, "table 't'");
  EXPECT_OK(other.Lookup({Ids{0}}, ViewOf(row, kDim)));
  EXPECT_OK(writer.Wait());
}

INSTANTIATE_TEST_SUITE_P(Fleets, WireTest,
                         testing::Values(Arrangement{false, 1}, Arrangement{false, 2},
                                         Arrangement{true, 1}, Arrangement{true, 2}),
                         NameOfArrangement);

TEST(TicketTest, AnUpdateWhoseTicketHasGoneSendsItsIdsAgain) {
  const LocalFleet servers(1, "cpu", {"--max_ticket_bytes=40000"});
  const Fleet fleet = servers.Connect();
  const Table table = ValueOf(
      fleet.CreateTable({"t", kRows, 1, Optimizer::Sgd(1), {}, {}, {}, Initializer::Constant(0)}));
  const Ids ids = Iota(kRows);
  Backward part;
  for (int lookup = 0; lookup < 3; ++lookup) part.Add(fleet, "t", {ids}, Floats(kRows, 1));
  EXPECT_LE(servers.Metric("embedshard_ticket_bytes"), 40000);
  ASSERT_OK(fleet.Update(part.features, part.gradients()));
  EXPECT_THAT(WeightsOf(table, ids), Each(-3));
}

TEST(SharedMemoryTest, ItIsOffUnlessTheServerOffersIt) {
  const LocalFleet servers(1);
  const Fleet fleet = servers.Connect({.share_memory = true});
  LookUp(ValueOf(fleet.CreateTable({"t", kRows, kDim})), {Iota(kRows)});
  EXPECT_EQ(fleet.statistics().shared_bytes, 0);
  EXPECT_GE(fleet.statistics().received_bytes, kBytes);
}

TEST(SharedMemoryTest, TheBuffersOfAClientThatIsKilledAreFreed) {
  const LocalFleet servers(1, "cpu", {"--share_memory"});
  harness::Process client({harness::ProgramPath("embedshard"), "bench", "--tables=1",
                           "--steps=20000", "--addresses=" + servers.addresses()});
  const auto await = [&](bool shared) {
    for (int i = 0; i < 3000; ++i) {
      if ((servers.Metric("embedshard_shared_memory_bytes") > 0) == shared) return true;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    return false;
  };
  ASSERT_TRUE(await(true));
  client.Signal(SIGKILL);
  EXPECT_TRUE(await(false));
}

}  // namespace
}  // namespace embedshard
