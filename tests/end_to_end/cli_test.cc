// The commands of `embedshard` that change a fleet or measure it.

#include <csignal>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "embedshard/client/writer.h"
#include "tests/end_to_end/fixture.h"

namespace embedshard {
namespace {

using harness::Finished;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using Words = std::vector<std::string>;

class CliTest : public testing::Test {
 public:
  ~CliTest() override { std::filesystem::remove_all(folder); }

  Words Command(Words words) const {
    words.insert(words.begin(), harness::ProgramPath("embedshard"));
    words.push_back("--addresses=" + servers.addresses());
    return words;
  }

  std::string Run(const Words& words, int status = 0) const {
    const Finished run = harness::RunToEnd(Command(words));
    EXPECT_EQ(run.status, status) << run.output;
    return run.output;
  }

  Floats Weights(const std::string& name) const {
    return WeightsOf(ValueOf(servers.Connect().OpenTable(name)), Iota(10));
  }

  const std::string folder = absl::StrCat(testing::TempDir(), "cli-", NewWriterId());
  LocalFleet servers{2, "cpu", {"--checkpoint_dir=" + folder}};
  const Table table =
      ValueOf(servers.Connect().CreateTable({"t", 10, 3, {}, {}, {}, Sharding::kRows}));
};

TEST_F(CliTest, AFlagOfAnotherCommandIsNotIgnoredInSilence) {
  EXPECT_THAT(Run({"save", "first", "--json"}), HasSubstr("save does not use --json"));
  ASSERT_OK(table.Update({Iota(10)}, ViewOf(Floats(30, 1), 3)));
  const Floats trained = Weights("t");
  for (const Words& words :
       {Words{"restore", "--dry_run"}, Words{"restore", "--checkpoint", "x"},
        Words{"reset", "--only=u"}, Words{"alter", "t", "--rows=99", "--dry_run"}}) {
    EXPECT_THAT(Run(words, 1), HasSubstr(words[0] + " does not take --"));
  }
  EXPECT_EQ(Weights("t"), trained);
  EXPECT_THAT(Run({"alter", "t", "--rows=20", "--lr=0.5", "--timeout=9s"}),
              testing::Not(HasSubstr("does not")));
  EXPECT_THAT(Run({"alter", "t", "--settings=weight_decay=0.1"}), HasSubstr("weight_decay_mode"));
}

TEST_F(CliTest, AFleetThatHasLostAShardIsUnhealthyUntilItIsRestored) {
  ASSERT_OK(table.Update({Iota(10)}, ViewOf(Floats(30, 1), 3)));
  const Floats trained = Weights("t");
  EXPECT_THAT(Run({"save", "first"}), HasSubstr("saved first: 1 tables"));
  EXPECT_THAT(Run({"checkpoints"}), ContainsRegex("first +[-0-9T:]+Z +2 +1 +0"));
  EXPECT_THAT(Run({"status", "--json"}), HasSubstr(R"({"healthy":true,"error":null)"));

  servers.Restart(1);
  EXPECT_THAT(Run({"status"}, 1), HasSubstr("NEEDS_RESTORE"));
  EXPECT_THAT(Run({"status", "--json"}, 1), HasSubstr(R"("healthy":false)"));
  EXPECT_THAT(Run({"restore", "second"}, 1), HasSubstr("second"));
  EXPECT_THAT(Run({"restore"}), HasSubstr("restored first"));
  Run({"status"});
  EXPECT_EQ(Weights("t"), trained);

  Run({"delete", "first"});
  EXPECT_THAT(Run({"checkpoints"}), Not(HasSubstr("first")));
  Run({"reset"});
  EXPECT_THAT(ValueOf(servers.Connect().ListTables()), IsEmpty());
}

TEST_F(CliTest, ATimerSavesKeepsTheLatestAndStopsOnASignal) {
  harness::Process timer(Command({"save", "--every=1s", "--keep=1"}));
  for (int i = 0; i < 2; ++i) ASSERT_THAT(timer.ReadLine(), HasSubstr("saved auto-"));
  timer.Signal(SIGTERM);
  EXPECT_EQ(timer.Wait(), 0);
  EXPECT_EQ(ValueOf(servers.Connect().Checkpoints()).size(), 1);
}

TEST_F(CliTest, AnExportStartsANewTable) {
  const std::string file = folder + "/t.safetensors";
  Run({"export", "t", file});
  EXPECT_THAT(Run({"import", "u", file}, 1), HasSubstr("--optimizer"));
  EXPECT_THAT(Run({"import", "u", file, "--optimizer=lion"}, 1), HasSubstr("'lion'"));
  Run({"import", "u", file, "--optimizer=adam"});
  EXPECT_EQ(Weights("u"), Weights("t"));
}

TEST_F(CliTest, BenchReportsTimesAndBytesAndLeavesNoTable) {
  const std::string report = Run({"bench", "--tables=1", "--dim=64", "--batch=16", "--steps=3"});
  EXPECT_THAT(report, ContainsRegex("step +[0-9.]+ +[0-9.]+\n"));
  EXPECT_THAT(report, HasSubstr("receives 4.0 KiB"));
  EXPECT_THAT(report, HasSubstr("shard kernels"));
  EXPECT_EQ(ValueOf(servers.Connect().ListTables()).size(), 1);
  EXPECT_THAT(Run({"bench", "--batch=0"}, 1), HasSubstr("at least 1"));
}

}  // namespace
}  // namespace embedshard
