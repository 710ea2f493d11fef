// Lanes at scale, and the way by gRPC when a proxy keeps them out.

#include <netinet/in.h>
#include <sys/socket.h>

#include <filesystem>
#include <fstream>
#include <iterator>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/substitute.h"
#include "base/descriptor.h"
#include "tests/end_to_end/trainers.h"
#include "tests/harness/scratch.h"

namespace embedshard {
namespace {

using testing::Each;

constexpr int64_t kDim = 64;
constexpr int64_t kRows = 4096;  // A MiB, which takes two lanes.

Table Counter(const Fleet& fleet, int64_t rows = kRows) {
  return ValueOf(fleet.CreateTable({.name = "t",
                                    .rows = rows,
                                    .dim = kDim,
                                    .optimizer = Optimizer::Sgd(1),
                                    .sharding = Sharding::kRows,
                                    .init = Initializer::Constant(0)}));
}

absl::Status Count(const Table& table) {
  const int64_t rows = table.definition().rows;
  return table.Update({Iota(rows)}, ViewOf(Floats(rows * kDim, -1), kDim));
}

int64_t ThreadsOf(pid_t process) {
  return std::distance(
      std::filesystem::directory_iterator(absl::StrCat("/proc/", process, "/task")), {});
}

std::string FreeAddress() {
  const Descriptor listener(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in name{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(name);
  EXPECT_EQ(bind(listener.get(), reinterpret_cast<sockaddr*>(&name), size), 0);
  getsockname(listener.get(), reinterpret_cast<sockaddr*>(&name), &size);
  return absl::StrCat("127.0.0.1:", ntohs(name.sin_port));
}

TEST(LanesTest, BehindAnHttp2ProxyStepsGoByGrpcAndTheClientSaysSoOnce) {
  if (!harness::IsOnPath("nginx")) GTEST_SKIP() << "nginx is not on PATH";
  const LocalFleet servers(1);
  const harness::Scratch folder;
  const std::string address = FreeAddress();
  std::ofstream(folder / "nginx.conf")
      << absl::Substitute(R"(
      daemon off; master_process off; pid $0/pid; events {}
      http {
        access_log off; client_max_body_size 0; client_body_temp_path $0; proxy_temp_path $0;
        fastcgi_temp_path $0; uwsgi_temp_path $0; scgi_temp_path $0;
        server { listen $1 http2; location / { grpc_pass $2; } }
      })",
                          folder.path(), address, servers.address(0));
  const harness::Process nginx({"nginx", "-e", "stderr", "-c", folder / "nginx.conf"});

  testing::internal::CaptureStderr();
  const Table table = Counter(ValueOf(Fleet::Connect({address})));
  for (int step = 1; step <= 20; ++step) {
    EXPECT_OK(Count(table));
    EXPECT_THAT(LookUp(table, {Iota(kRows)}), Each(step));
  }
  const std::vector<std::string> said =
      absl::StrSplit(testing::internal::GetCapturedStderr(), '\n', absl::SkipEmpty());
  EXPECT_THAT(said, testing::ElementsAre(testing::HasSubstr("perhaps a proxy); steps go by gRPC")));
  EXPECT_EQ(servers.Metric("embedshard_lane_requests_total"), 0);
}

TEST(LanesTest, AShardServes256ClientsOnFewThreads) {
  constexpr int kClients = 256;
  LocalFleet servers(1);
  const Table counter = Counter(servers.Connect());
  std::vector<Table> tables;
  tables.reserve(kClients);
  for (int i = 0; i < kClients; ++i) {
    const Fleet fleet =
        servers.Connect({.retry_timeout = std::chrono::minutes(1), .cpu_threads = 1});
    tables.push_back(ValueOf(fleet.OpenTable("t")));
  }
  const int64_t before = ThreadsOf(servers.process(0).pid());
  std::vector<std::future<absl::Status>> steps;
  steps.reserve(kClients);
  for (const Table& table : tables) steps.push_back(InBackground([&] { return Count(table); }));
  for (std::future<absl::Status>& step : steps) EXPECT_OK(step.get());
  EXPECT_GE(servers.Metric("embedshard_lanes"), kClients);
  EXPECT_LE(ThreadsOf(servers.process(0).pid()) - before, 48);
  EXPECT_THAT(WeightsOf(counter, Iota(kRows)), Each(kClients));
}

TEST(LanesTest, AClientReaches64ShardsOnFewThreads) {
  constexpr int kShards = 64;
  const LocalFleet servers(kShards);
  const Table table = Counter(servers.Connect({.cpu_threads = 1}), kShards * kRows / 2);
  const int64_t before = ThreadsOf(getpid());
  for (int step = 0; step < 3; ++step) ASSERT_OK(Count(table));
  EXPECT_THAT(LookUp(table, {Iota(kShards * kRows / 2)}), Each(3));
  EXPECT_GE(servers.Metric("embedshard_lanes"), kShards);
  EXPECT_LE(ThreadsOf(getpid()) - before, 32);
}

TEST(LanesTest, LanesAreOpenedAgainAfterARestartAndCloseWithTheirClient) {
  LocalFleet servers(1);
  std::optional<Fleet> fleet = servers.Connect({.retry_timeout = std::chrono::minutes(1)});
  ASSERT_OK(Count(Counter(*fleet)));
  servers.Restart(0);
  ASSERT_OK(Count(Counter(*fleet)));
  EXPECT_EQ(servers.Metric("embedshard_lane_requests_total"), 1);
  fleet.reset();
  for (int tries = 0; servers.Metric("embedshard_lanes") > 0; ++tries) {
    ASSERT_LT(tries, 6000);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace
}  // namespace embedshard
