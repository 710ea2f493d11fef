// Saves, restores and restarts of real servers.

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <future>
#include <mutex>
#include <optional>

#include "server/store/file_system.h"
#include "tests/durability/job.h"
#include "wire/stored/manifest.h"

namespace embedshard {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<std::string> NamesOfCheckpoints(const Fleet& fleet) {
  std::vector<std::string> names;
  for (const Checkpoint& checkpoint : ValueOf(fleet.Checkpoints()))
    names.push_back(checkpoint.name);
  return names;
}

std::vector<std::string> PartsUnder(const std::string& folder) {
  std::vector<std::string> paths;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.path().extension() == ".safetensors") paths.push_back(entry.path());
  }
  std::ranges::sort(paths);
  return paths;
}

std::string WithABitFlipped(std::string bytes, size_t at) {
  bytes[at] ^= 1;
  return bytes;
}

// Two ranks of one job, which train on threads of their own until they are stopped.
class Background {
 public:
  static constexpr int kRanks = 2;

  explicit Background(const LocalFleet& servers, int first = 0, int end = INT32_MAX)
      : begun_(first), end_(end) {
    const uint64_t id = NewWriterId();
    for (int rank = 0; rank < kRanks; ++rank) {
      const Job job(servers.Connect(Patient()), id, rank, kRanks);
      ranks_.push_back(std::async(std::launch::async, [this, job, first] {
        for (int step = first; Begin(step); ++step) job.Train(step, step + 1);
      }));
    }
  }
  ~Background() { Limit(); }

  void AwaitSteps(int count) {
    for (const int wanted = begun_ + count; begun_ < wanted;) {
      if (ranks_[0].wait_for(std::chrono::milliseconds(1)) == std::future_status::ready) return;
    }
  }
  void Join() {
    for (std::future<void>& rank : ranks_) rank.get();
  }
  // Returns the number of the next step.
  int Stop() {
    Limit();
    Join();
    return end_;
  }

 private:
  bool Begin(int step) {
    const std::lock_guard lock(mutex_);
    if (step < end_) begun_ = std::max<int>(begun_, step + 1);
    return step < end_;
  }
  void Limit() {
    const std::lock_guard lock(mutex_);
    end_ = begun_;
  }

  std::mutex mutex_;
  std::atomic<int> begun_;
  int end_;
  std::vector<std::future<void>> ranks_;
};

class Durable : public testing::TestWithParam<Arrangement> {
 protected:
  void SetUp() override {
    if (GetParam().cuda && kernels::GpuCount() == 0) GTEST_SKIP() << "no GPU";
    Start(GetParam().shards, GetParam().cuda);
    CreateTables(fleet(), GetParam().sharding);
  }

  // Kills any servers that there are.
  void Start(int shards, bool cuda) {
    servers_.emplace(shards, cuda ? "cuda:0" : "cpu", folder_.flags());
    fleet_ = servers_->Connect(Patient());
  }

  const Fleet& fleet() const { return *fleet_; }
  Snapshot Train(int first, int end) const {
    Job(fleet()).Train(first, end);
    return SnapshotOf(fleet());
  }
  testing::AssertionResult Holds(const Snapshot& want) const {
    return Same(SnapshotOf(fleet()), want);
  }
  testing::AssertionResult Restores(const std::string& name, const Snapshot& want) const {
    const absl::Status status = fleet().Restore(name).status();
    return status.ok() ? Holds(want) : testing::AssertionFailure() << status;
  }

  Scratch folder_;
  std::optional<LocalFleet> servers_;
  std::optional<Fleet> fleet_;
};

using ResumeTest = Durable;
INSTANTIATE_TEST_SUITE_P(, ResumeTest, testing::ValuesIn(TypicalArrangements()), NameOfArrangement);

TEST_P(ResumeTest, TrainingGoesOnBitForBitOnNewServers) {
  const Snapshot saved = Train(0, 10);
  EXPECT_EQ(ValueOf(fleet().Save("ten")).steps.at("half"), 10);
  const Snapshot later = Train(10, 20);
  ASSERT_FALSE(Same(later, saved));

  Start(GetParam().shards, GetParam().cuda);
  EXPECT_TRUE(Restores("ten", saved));
  EXPECT_TRUE(Same(Train(10, 20), later));
}

TEST_P(ResumeTest, IncrementsHoldChangesAndDeletions) {
  std::vector<Snapshot> saved = {Train(0, 6)};
  const Checkpoint full = ValueOf(fleet().Save("0", {.incremental = true}));
  EXPECT_EQ(full.increments, 0);
  for (int i = 1; i <= 3; ++i) {
    const Floats row(8, static_cast<float>(i));
    ASSERT_OK(ValueOf(fleet().OpenTable("plain")).Write(Ids{i}, {.weights = ViewOf(row, 8)}));
    saved.push_back(Train(4 + 2 * i, 6 + 2 * i));
    const Checkpoint made = ValueOf(fleet().Save(std::to_string(i), {.incremental = true}));
    EXPECT_EQ(made.increments, i);
    EXPECT_LT(made.written_bytes, full.written_bytes / 4);
  }
  const Snapshot later = Train(12, 18);
  for (int i = 0; i <= 3; ++i) EXPECT_TRUE(Restores(std::to_string(i), saved[i])) << i;
  EXPECT_TRUE(Same(Train(12, 18), later));

  // What was restored is the base of the next.
  EXPECT_EQ(ValueOf(fleet().Save("4", {.incremental = true})).increments, 4);
  EXPECT_TRUE(Restores("4", later));
}

TEST_P(ResumeTest, ARollingRestartInMidTrainingChangesNoBit) {
  ASSERT_OK(fleet().Save("start"));
  Background job(*servers_);
  for (int turn = 0; turn < 4; ++turn) {
    job.AwaitSteps(3);
    RestartCleanly(*servers_, turn % GetParam().shards);
  }
  job.AwaitSteps(3);
  const int steps = job.Stop();
  const Snapshot disturbed = SnapshotOf(fleet());

  ASSERT_OK(fleet().Restore("start"));
  Background(*servers_, 0, steps).Join();
  EXPECT_TRUE(Holds(disturbed));
}

using CheckpointTest = Durable;
INSTANTIATE_TEST_SUITE_P(, CheckpointTest,
                         testing::Values(Arrangement{false, 2}, Arrangement{true, 2}),
                         NameOfArrangement);

TEST_P(CheckpointTest, ASaveInMidTrainingCutsAllShardsAtOneStep) {
  Background job(*servers_);
  std::vector<Checkpoint> made;
  for (const char* name : {"a", "b", "c"}) {
    job.AwaitSteps(3);
    made.push_back(ValueOf(fleet().Save(name, {.incremental = true})));
  }
  const int steps = job.Stop();
  const Snapshot end = SnapshotOf(fleet());
  for (const Checkpoint& checkpoint : made) {
    ASSERT_OK(fleet().Restore(checkpoint.name));
    Background(*servers_, static_cast<int>(checkpoint.steps.at("plain")), steps).Join();
    EXPECT_TRUE(Holds(end)) << checkpoint.name;
  }
}

TEST_P(CheckpointTest, RestoresOntoAnyShardCountPlacementAndDevice) {
  Train(0, 8);
  ASSERT_OK(fleet().Save("latest"));
  const Snapshot saved = Train(8, 10);
  ASSERT_OK(fleet().Save("latest", {.incremental = true}));

  for (const auto& [cuda, shards, sharding] :
       {Arrangement{false, 3, Sharding::kRows}, Arrangement{GetParam().cuda, 2, Sharding::kTable},
        Arrangement{GetParam().cuda, 5, Sharding::kRows}, Arrangement{false, 1, Sharding::kRows}}) {
    SCOPED_TRACE(shards);
    Start(shards, cuda);
    ASSERT_OK(fleet().Reset());
    CreateTables(fleet(), sharding);
    const Table handle = ValueOf(fleet().OpenTable("plain"));
    EXPECT_TRUE(Restores("latest", saved));
    EXPECT_EQ(ValueOf(fleet().OpenTable("plain")).definition().sharding, sharding);
    EXPECT_EQ(LookUp(handle, {Ids{5}}), WeightsOf(ValueOf(fleet().OpenTable("plain")), {5}));
    // So that the next fleet reads the files of several others.
    ASSERT_OK(fleet().Save("latest", {.incremental = shards != 2}));
    Train(10, 12);
  }
}

TEST_P(CheckpointTest, ATableOfSeveralFilesReportsProgress) {
  ASSERT_OK(fleet().CreateTable(
      {.name = "long", .rows = 600'001, .dim = 1, .sharding = Sharding::kRows}));
  const Snapshot saved = Train(0, 2);
  std::pair<int64_t, int64_t> last;
  const Progress note = [&](int64_t done, int64_t total) { last = {done, total}; };
  const int64_t bytes = ValueOf(fleet().Save("long", {.progress = note})).bytes;
  EXPECT_EQ(last, std::pair(bytes, bytes));
  ASSERT_OK(fleet().Reset());
  EXPECT_TRUE(Holds({}));
  ASSERT_OK(fleet().Restore("", note));
  EXPECT_EQ(last, std::pair(2 * bytes, 2 * bytes));
  EXPECT_TRUE(Holds(saved));
}

TEST_P(CheckpointTest, AnIncrementFollowsTablesThatAreDroppedAndMadeAgain) {
  Train(0, 2);
  ASSERT_OK(fleet().Save("before"));
  ASSERT_OK(fleet().DropTable("half"));
  ASSERT_OK(fleet().DropTable("plain"));
  ASSERT_OK(fleet().CreateTable({.name = "plain", .rows = 50, .dim = 2}));
  const Snapshot saved = Train(2, 3);
  EXPECT_EQ(ValueOf(fleet().Save("after", {.incremental = true})).increments, 1);
  ASSERT_OK(fleet().Restore("before"));
  EXPECT_TRUE(Restores("after", saved));
}

TEST_P(CheckpointTest, AnIncrementWithoutAWholeBaseIsAFullSave) {
  const auto increments = [&](const std::string& name) {
    return ValueOf(fleet().Save(name, {.incremental = true})).increments;
  };
  ASSERT_OK(fleet().Save("deleted"));
  ASSERT_OK(fleet().DeleteCheckpoint("deleted"));
  EXPECT_EQ(increments("a"), 0);
  fs::remove(PartsUnder(folder_ / "parts").front());
  EXPECT_EQ(increments("b"), 0);
  const Snapshot saved = Train(0, 2);
  RestartCleanly(*servers_, 1);
  EXPECT_EQ(increments("c"), 0);
  EXPECT_TRUE(Restores("c", saved));
}

TEST_P(CheckpointTest, RetentionKeepsWhatAKeptCheckpointNeeds) {
  ASSERT_OK(fleet().Save("best"));
  std::vector<Snapshot> saved;
  for (int i = 0; i < 4; ++i) {
    saved.push_back(Train(i, i + 1));
    ASSERT_OK(fleet().Save("step-" + std::to_string(8 + i), {.incremental = true, .keep = 2}));
  }
  EXPECT_THAT(NamesOfCheckpoints(fleet()), ElementsAre("best", "step-10", "step-11"));
  ASSERT_OK(fleet().DeleteCheckpoint("best"));
  EXPECT_TRUE(Restores("step-10", saved[2]));
  EXPECT_TRUE(Restores("", saved[3]));

  ASSERT_OK(fleet().Save("step-12", {.keep = 1}));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_ / "parts"), {}), 1);
  ASSERT_OK(fleet().DeleteCheckpoint("step-12"));
  EXPECT_TRUE(fs::is_empty(folder_ / "parts"));
  EXPECT_FAILS(fleet().DeleteCheckpoint("step-12"), kNotFound, "step-12");
  EXPECT_FAILS(fleet().Restore(), kNotFound, "no checkpoint");
}

TEST_P(CheckpointTest, PartsWithLongHeadersRestore) {
  const Snapshot saved = Train(0, 3);
  ASSERT_OK(fleet().Save("c"));
  const std::string path = folder_ / "c.manifest.json";
  v1::Manifest manifest = ValueOf(DecodeManifest(ReadFile(path)));
  for (v1::SavedTable& table : *manifest.mutable_tables()) {
    for (v1::SavedFile& file : *table.mutable_files()) {
      std::string part = ReadFile(folder_ / file.path());
      uint64_t header = 0;
      std::memcpy(&header, part.data(), sizeof(header));
      part.insert(sizeof(header) + header, 600'000, ' ');
      header += 600'000;
      std::memcpy(part.data(), &header, sizeof(header));
      WriteFile(folder_ / file.path(), part);
      file.set_bytes(std::ssize(part));
      file.set_checksum(Checksum(part));
    }
  }
  WriteFile(path, EncodeManifest(manifest));
  Train(3, 4);
  EXPECT_TRUE(Restores("c", saved));
}

TEST_P(CheckpointTest, ADamagedPartIsNamedAndChangesNoShard) {
  const Snapshot saved = Train(0, 3);
  ASSERT_OK(fleet().Save("c"));
  const Snapshot now = Train(3, 4);
  const std::string part = PartsUnder(folder_ / "parts").back();
  const std::string good = ReadFile(part);
  for (const std::string& bad : {WithABitFlipped(good, 20), WithABitFlipped(good, good.size() - 1),
                                 good.substr(0, good.size() / 2), good + "x", std::string()}) {
    WriteFile(part, bad);
    EXPECT_FAILS(fleet().Restore("c"), kDataLoss, part + " is damaged");
  }
  fs::remove(part);
  EXPECT_FAILS(fleet().Restore("c"), kDataLoss, part + " is missing");
  EXPECT_TRUE(Holds(now));
  WriteFile(part, good);
  EXPECT_TRUE(Restores("c", saved));
}

TEST_P(CheckpointTest, ADamagedManifestIsListedAndItsPartsAreKept) {
  const Snapshot saved = Train(0, 3);
  ASSERT_OK(fleet().Save("c"));
  const std::string path = folder_ / "c.manifest.json";
  const std::string good = ReadFile(path);
  for (const std::string& bad :
       {WithABitFlipped(good, good.size() / 2), good.substr(0, good.size() / 2), std::string("{}"),
        std::string()}) {
    WriteFile(path, bad);
    EXPECT_FAILS(fleet().Restore("c"), kDataLoss, path);
  }
  Train(3, 4);
  ASSERT_OK(fleet().Save("d"));
  EXPECT_THAT(ValueOf(fleet().Checkpoints()).at(0).damage, HasSubstr("checksum"));
  EXPECT_FAILS(fleet().Restore(), kDataLoss, "name the checkpoint");
  WriteFile(path, good);
  EXPECT_TRUE(Restores("c", saved));
}

TEST_P(CheckpointTest, BadNamesAndOptionsAreRefused) {
  for (const std::string& name : std::vector<std::string>{"../out",
                                                          folder_ / "out",
                                                          "a/b",
                                                          "..",
                                                          ".hidden",
                                                          "a b",
                                                          {"a\0b", 3},
                                                          std::string(129, 'n')}) {
    EXPECT_FAILS(fleet().Save(name), kInvalidArgument, "checkpoint name");
    EXPECT_FAILS(fleet().Restore(name), kInvalidArgument, "checkpoint name");
    EXPECT_FAILS(fleet().DeleteCheckpoint(name), kInvalidArgument, "checkpoint name");
  }
  EXPECT_FAILS(fleet().Save(""), kInvalidArgument, "checkpoint name");
  EXPECT_FAILS(fleet().Save("c", {.keep = -1}), kInvalidArgument, "keep");
  EXPECT_FAILS(fleet().Restore("absent"), kNotFound, "'absent'");
  EXPECT_THAT(NamesOfCheckpoints(fleet()), ElementsAre());
}

TEST_P(CheckpointTest, ACheckpointThatDoesNotFitOneShardChangesNone) {
  ASSERT_OK(fleet().Save("c"));
  servers_->Restart(1, {"--max_tables=2"});
  ASSERT_OK(fleet().Reset());
  ASSERT_OK(fleet().CreateTable({.name = "t", .rows = 9, .dim = 2, .sharding = Sharding::kRows}));
  const Snapshot now = Train(0, 1);
  EXPECT_FAILS(fleet().Restore("c"), kResourceExhausted, "does not fit");
  EXPECT_TRUE(Holds(now));
}

TEST_P(CheckpointTest, ShardsThatDoNotShareADirectorySaveNothing) {
  const Scratch other;
  servers_->Restart(1, other.flags());
  ASSERT_OK(fleet().Reset());
  CreateTables(fleet());
  EXPECT_FAILS(fleet().Save("c"), kDataLoss, "share one directory");
  EXPECT_THAT(NamesOfCheckpoints(fleet()), ElementsAre());
  servers_->Restart(1, {"--checkpoint_dir="});
  EXPECT_FAILS(fleet().Save("c"), kFailedPrecondition, "--checkpoint_dir");
}

TEST_P(CheckpointTest, ARestoreEndsWritersAndStopsOtherClients) {
  ASSERT_OK(fleet().Save("c"));
  const Fleet other = servers_->Connect();
  const Table table = ValueOf(other.OpenTable("plain"));
  const Writer writer = ValueOf(Writer::Open(other, {.id = NewWriterId(), .tables = {table}}));
  ASSERT_OK(fleet().Restore("c"));
  Floats row(8);
  EXPECT_FAILS(table.Lookup({Ids{1}}, ViewOf(row, 8)), kFailedPrecondition, "restored");
  ASSERT_OK(other.Refresh());
  EXPECT_OK(table.Lookup({Ids{1}}, ViewOf(row, 8)));
  EXPECT_FAILS(writer.Step({}, {}), kFailedPrecondition, "restored");
}

TEST_P(CheckpointTest, AKilledShardNeverPassesForCurrent) {
  const Snapshot saved = Train(0, 2);
  ASSERT_OK(fleet().Save("two"));
  RestartCleanly(*servers_, 1);  // The state that this saves must not be loaded twice.
  Train(2, 4);
  const Table table = ValueOf(fleet().OpenTable("plain"));
  servers_->Restart(1);

  const std::string advice = "restore checkpoint 'two'";
  for (int start = 0; start < 2; ++start) {
    Floats rows(4 * 8);
    EXPECT_FAILS(table.Lookup({Iota(4)}, ViewOf(rows, 8)), kDataLoss, advice);
    EXPECT_FAILS(fleet().Save("bad"), kDataLoss, advice);
    EXPECT_FAILS(servers_->Connect().OpenTable("plain"), kDataLoss, advice);
    EXPECT_FAILS(servers_->Connect().CreateTable(table.definition()), kDataLoss, advice);
    RestartCleanly(*servers_, 1);
  }
  EXPECT_TRUE(Restores("", saved));
  EXPECT_EQ(LookUp(table, {Iota(4)}).size(), 4 * 8);
}

TEST_P(CheckpointTest, AShardWhoseSavedStateIsDamagedNeedsARestore) {
  for (const bool rows : {false, true}) {
    Train(0, 2);
    servers_->process(1).Signal(SIGTERM);
    ASSERT_EQ(servers_->process(1).Wait(), 0);
    const std::string path =
        rows ? PartsUnder(folder_ / "shards/1").back() : folder_ / "shards/1/state";
    WriteFile(path, WithABitFlipped(ReadFile(path), 30));
    servers_->Restart(1);
    EXPECT_FAILS(servers_->Connect().OpenTable("plain"), kDataLoss, path + " is damaged");
    ASSERT_OK(fleet().Reset());
    CreateTables(fleet());
  }
}

TEST_P(CheckpointTest, TwoServersCannotShareAShardsFolder) {
  const harness::Finished second =
      harness::RunToEnd({harness::ProgramPath("embedshard-server"), "--listen=127.0.0.1:0",
                         "--metrics_listen=", "--device=cpu", folder_.flags()[0]});
  EXPECT_EQ(second.status, 1);
  EXPECT_THAT(second.output, HasSubstr("--checkpoint_dir of its own"));
}

}  // namespace
}  // namespace embedshard
