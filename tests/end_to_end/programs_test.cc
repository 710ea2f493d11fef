// The two programs as an operator sees them, other tools against them, and the docs' examples.

#include <csignal>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "cpp_client_example.h"
#include "tests/end_to_end/fixture.h"

namespace embedshard {
namespace {

using harness::Finished;
using harness::ProgramPath;
using harness::RunToEnd;
using testing::ContainsRegex;
using testing::HasSubstr;

void ExpectServerRefuses(const std::string& flag, const std::string& message) {
  const Finished server = RunToEnd({ProgramPath("embedshard-server"), "--listen=127.0.0.1:0",
                                    "--metrics_listen=127.0.0.1:0", "--device=cpu", flag});
  EXPECT_EQ(server.status, 1) << flag;
  EXPECT_THAT(server.output, HasSubstr(message));
}

TEST(ServerTest, ExitsCleanlyOnEitherSignalWithAClientConnected) {
  for (const int signal : {SIGTERM, SIGINT}) {
    LocalFleet servers(1);
    const Fleet fleet = servers.Connect();
    ASSERT_OK(fleet.CreateTable({"t", 10, 4}));
    servers.process(0).Signal(signal);
    EXPECT_EQ(servers.process(0).ReadLine(), "") << "only the ready line is on standard output";
    EXPECT_EQ(servers.process(0).Wait(), 0);
  }
}

TEST(ServerTest, BadFlagsAreNamed) {
  ExpectServerRefuses("--shard_index=1", "--shard_index is 1, want 0 to 0");
  ExpectServerRefuses("--shard_count=0", "--shard_count is 0");
  ExpectServerRefuses("--max_message_bytes=2147483648", "--max_message_bytes is 2147483648");
  ExpectServerRefuses("--listen=7470", "--listen is '7470', want host:port");
  ExpectServerRefuses("--device=tpu", "got device 'tpu'");
  ExpectServerRefuses("extra", "got 'extra'");
}

TEST(ServerTest, AGpuThatIsNotThereIsAnErrorAndNotTheCpu) {
  ExpectServerRefuses(absl::StrCat("--device=cuda:", kernels::GpuCount()), "[critical]");
}

TEST(ServerTest, TwoShardsCannotShareAPort) {
  const LocalFleet& servers = LocalFleet::Shared(1);
  ExpectServerRefuses(absl::StrCat("--listen=", servers.address(0)), "cannot listen on");
  ExpectServerRefuses(absl::StrCat("--metrics_listen=", servers.metrics_address(0)),
                      "cannot serve metrics");
}

TEST(CliReportTest, StatusShowsEachShardAndFailsWhenOneIsDown) {
  LocalFleet servers(2);
  const std::vector<std::string> command = {ProgramPath("embedshard"), "status",
                                            absl::StrCat("--addresses=", servers.addresses())};
  const Finished healthy = RunToEnd(command);
  EXPECT_EQ(healthy.status, 0);
  EXPECT_THAT(healthy.output, ContainsRegex(servers.address(1) + " +SERVING +1/2 +cpu"));

  servers.process(1).Signal(SIGKILL);
  servers.process(1).Wait();
  const Finished broken = RunToEnd(command);
  EXPECT_EQ(broken.status, 1);
  EXPECT_THAT(broken.output, ContainsRegex(servers.address(0) + " +SERVING +0/2"));
  EXPECT_THAT(broken.output, ContainsRegex(servers.address(1) + " +UNAVAILABLE"));
}

TEST(CliReportTest, TablesShowsDefinitionsAndSteps) {
  const LocalFleet& servers = LocalFleet::Shared(2);
  const Table table = ValueOf(servers.Connect().CreateTable({"items", 1024, 3}));
  ASSERT_OK(table.Update({Ids{1}}, ViewOf(Floats(3, 1), 3)));
  const Finished tables =
      RunToEnd({"env", absl::StrCat("EMBEDSHARD_ADDRESSES=", servers.addresses()),
                ProgramPath("embedshard"), "tables"});
  EXPECT_EQ(tables.status, 0);
  EXPECT_EQ(tables.output,
            "NAME   ROWS  DIM  DTYPE    OPTIMIZER        SHARDING  STEP  MEMORY\n"
            "items  1024  3    float32  rowwise_adagrad  table     1     16.0 KiB\n");
}

TEST(CliReportTest, AnUnknownCommandPrintsTheUsage) {
  const Finished cli = RunToEnd({ProgramPath("embedshard"), "dance"});
  EXPECT_EQ(cli.status, 2);
  EXPECT_THAT(cli.output, HasSubstr("usage: embedshard"));
}

TEST(ToolsTest, PromtoolAcceptsTheMetrics) {
  if (!harness::IsOnPath("promtool")) GTEST_SKIP() << "promtool is not on PATH";
  const LocalFleet& servers = LocalFleet::Shared(1);
  const Fleet fleet = servers.Connect();
  const Table table = ValueOf(fleet.CreateTable({R"(a "quoted" \ name})", 10, 2}));
  ASSERT_OK(table.Update({Ids{1}}, ViewOf(LookUp(table, {Ids{1}}), 2)));
  EXPECT_FAILS(fleet.OpenTable("missing"), kNotFound, "missing");

  const std::string metrics = servers.Scrape(0);
  EXPECT_THAT(metrics, HasSubstr(R"(table="a \"quoted\" \\ name}")"));
  EXPECT_THAT(metrics, HasSubstr(R"(code="NOT_FOUND")"));
  const Finished promtool =
      RunToEnd({"sh", "-c", "printf %s \"$0\" | promtool check metrics", metrics});
  EXPECT_EQ(promtool.status, 0) << promtool.output;
}

// The text of the next fenced block of `language` from `position`, which is moved past it.
std::string NextBlock(const std::string& page, const std::string& language, size_t& position) {
  const std::string fence = absl::StrCat("```", language, "\n");
  position = page.find(fence, position);
  if (position == std::string::npos) return "";
  const size_t begin = position + fence.size();
  position = page.find("```", begin);
  return page.substr(begin, position - begin);
}

// The page covers reflection, health, creating a table, a lookup and an update.
TEST(ToolsTest, GrpcurlPrintsWhatTheProtocolPageShows) {
  if (!harness::IsOnPath("grpcurl")) GTEST_SKIP() << "grpcurl is not on PATH";
  const LocalFleet& servers = LocalFleet::Shared(1);
  const std::string page = harness::ReadSharedFile("docs/protocol.md");
  int commands = 0;
  size_t position = 0;
  for (std::string command; !(command = NextBlock(page, "sh", position)).empty(); ++commands) {
    const Finished shell =
        RunToEnd({"env", absl::StrCat("SHARD=", servers.address(0)), "sh", "-ec", command});
    EXPECT_EQ(shell.status, 0) << command;
    // Newer versions of gRPC list this one too.
    const std::string output =
        absl::StrReplaceAll(shell.output, {{"grpc.reflection.v1.ServerReflection\n", ""}});
    EXPECT_EQ(output, NextBlock(page, "text", position)) << command;
  }
  EXPECT_EQ(commands, 5);
}

TEST(DocsTest, TheCppClientPagesExampleTakesAStep) {
  const LocalFleet& servers = LocalFleet::Shared(2);
  ASSERT_OK(TrainOneStep(servers.addresses()));
  const Table table = ValueOf(servers.Connect().OpenTable("items"));
  EXPECT_THAT(AccumulatorsOf(table, {7, 8}), testing::ElementsAre(testing::Gt(0), 0));
}

}  // namespace
}  // namespace embedshard
