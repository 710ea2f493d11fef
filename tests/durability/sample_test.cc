// What earlier releases have stored must open. The samples never change.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "tests/durability/job.h"

namespace embedshard {
namespace {

using ::testing::ElementsAre;

// What the samples hold: a save after 2 steps, and an increment after a third. With
// EMBEDSHARD_WRITE_SAMPLE set to a folder, a test makes its sample there, for a new version.
class SampleTest : public testing::Test {
 protected:
  static constexpr float kRate = 0.5F;

  // Every number is a small multiple of a power of two, so no rounding can change it.
  static void Make(const Fleet& fleet) {
    const TableDefinition common{.dim = 2,
                                 .optimizer = Optimizer::Sgd(kRate),
                                 .sharding = Sharding::kRows,
                                 .init = Initializer::Constant(1)};
    TableDefinition items = common;
    items.name = "items";
    items.rows = 5;
    items.dtype = DType::kFloat16;
    TableDefinition users = common;
    users.name = "users";
    users.keys = Keys{.capacity = 10, .admit_after = 2};
    TableDefinition moments = common;
    moments.name = "moments";
    moments.rows = 2;
    moments.optimizer = Optimizer::Adam();
    for (const TableDefinition& table : {items, users, moments})
      ASSERT_OK(fleet.CreateTable(table));
    const Floats first = {1, 2, 3, 4};
    const Floats second = {5, 6, 7, 8};
    ASSERT_OK(ValueOf(fleet.OpenTable("moments"))
                  .Write(Iota(2), {.exp_avg = ViewOf(first, 2), .exp_avg_sq = ViewOf(second, 2)}));
    Step(fleet, {0, 1}, {-7, INT64_MAX});
    Step(fleet, {1, 4}, {-7, 42});
    ASSERT_OK(fleet.Save("sample"));
    Step(fleet, {1, 2}, {-7, 42});
    ASSERT_OK(fleet.Save("sample", {.incremental = true}));
  }

  static void Step(const Fleet& fleet, const Ids& items, const Ids& users) {
    const Floats gradient = {1, 2, 3, 4};
    ASSERT_OK(ValueOf(fleet.OpenTable("items")).Update({items}, ViewOf(gradient, 2)));
    ASSERT_OK(ValueOf(fleet.OpenTable("users")).Update({users}, ViewOf(gradient, 2)));
  }

  std::vector<std::string> MakersFlags() const {
    const char* const destination = std::getenv("EMBEDSHARD_WRITE_SAMPLE");
    return {"--checkpoint_dir=" + (destination != nullptr ? destination : scratch_ / "new")};
  }

  std::vector<std::string> FlagsForACopyOf(const std::string& sample) const {
    std::filesystem::copy(harness::ProgramPath("../share/durability/" + sample), scratch_ / "copy",
                          std::filesystem::copy_options::recursive);
    return {"--checkpoint_dir=" + scratch_ / "copy"};
  }

 private:
  const Scratch scratch_;
};

TEST_F(SampleTest, AVersion1CheckpointOpens) {
  const LocalFleet makers(2, "cpu", MakersFlags());
  Make(makers.Connect());

  const LocalFleet servers(3, "cpu", FlagsForACopyOf("version1"));
  const Fleet fleet = servers.Connect();
  EXPECT_EQ(ValueOf(fleet.Restore("sample")).increments, 1);
  EXPECT_TRUE(Same(SnapshotOf(fleet), SnapshotOf(makers.Connect())));
  EXPECT_THAT(WeightsOf(ValueOf(fleet.OpenTable("items")), Iota(5)),
              ElementsAre(0.5, 0, -1.5, -3, -0.5, -1, 1, 1, -0.5, -1));
  const Table users = ValueOf(fleet.OpenTable("users"));
  EXPECT_THAT(ValueOf(users.Ids()), ElementsAre(-7, 42));
  Step(fleet, {0, 1}, {INT64_MAX, 5});  // The first had been seen once.
  EXPECT_THAT(ValueOf(users.Ids()), ElementsAre(-7, 42, INT64_MAX));
}

TEST_F(SampleTest, ShardsStartFromVersion1StateAndRememberTheirWriters) {
  const auto open = [](const Fleet& fleet, uint64_t id) {
    return Writer::Open(fleet, {.id = id, .tables = {ValueOf(fleet.OpenTable("items"))}});
  };
  LocalFleet makers(2, "cpu", MakersFlags());
  Make(makers.Connect());
  ASSERT_OK(open(makers.Connect(), 7));
  const Snapshot made = SnapshotOf(makers.Connect());
  for (const int shard : {0, 1}) {
    makers.process(shard).Signal(SIGTERM);
    ASSERT_EQ(makers.process(shard).Wait(), 0);
  }

  const LocalFleet servers(2, "cpu", FlagsForACopyOf("version1-stopped"));
  const Fleet fleet = servers.Connect();
  EXPECT_TRUE(Same(SnapshotOf(fleet), made));
  EXPECT_FAILS(open(fleet, 7), kAlreadyExists, "rank 0 has been opened before");
  EXPECT_OK(open(fleet, 8));
}

}  // namespace
}  // namespace embedshard
