// Every kind of caller at once on one shard, without gRPC. This is what ThreadSanitizer runs.

#include <atomic>
#include <functional>
#include <thread>

#include "embedshard/v1/checkpoint.pb.h"
#include "server/metrics/shard_metrics.h"
#include "tests/durability/disk.h"
#include "tests/server/deferred_shard.h"

namespace embedshard::server {
namespace {

using absl::StrCat;
using harness::ValueOf;
using Text = const std::string&;

constexpr int kRanks = 3;
constexpr int kSteps = 40;
constexpr int kIds = 9000;  // Enough for a ticket's ids to be sorted on another thread.

class ConcurrencyTest : public testing::Test {
 protected:
  template <typename Request, typename Reply>
  Reply Ask(Text method, Text text) {
    return ValueOf(BeginCall<Reply>(*service_, method, Parse<Request>(text)).get());
  }

  void Create(Text fields) {
    Ask<v1::CreateTableRequest, v1::TableInfo>(
        "Shard/CreateTable",
        StrCat("definition { dim: 1 init { constant: 0 } optimizer { kind: SGD lr: 1 } ", fields,
               " }"));
  }

  v1::LookupResponse Lookup(Text table, const std::vector<int32_t>& ids) {
    return Ask<v1::LookupRequest, v1::LookupResponse>(
        "Shard/Lookup",
        StrCat("want_ticket: true tables { name: '", table, "' } features { pooling: SUM ids ",
               Int32s(ids), " offsets ", Int32s({0, static_cast<int32_t>(ids.size())}), " }"));
  }

  // Each step of all ranks adds kRanks * kIds to row 0, which only they update.
  void Train(int rank) {
    const std::string who = StrCat("writer: 1 rank: ", rank);
    Ask<v1::OpenWriterRequest, v1::OpenWriterResponse>(
        "Shard/OpenWriter",
        StrCat(who, " nonce: 1 timeout_ms: 200000 tables { name: 't' } world_size: ", kRanks));
    for (int step = 1; step <= kSteps; ++step) {
      const uint64_t ticket = Lookup("t", std::vector<int32_t>(kIds, 0)).ticket();
      const auto part = Parse<v1::PartRequest>(
          StrCat(who, " number: ", step, " reduction: SUM update { tables { table { name: 't' } } ",
                 "features { ticket: ", ticket, " } gradients ", Float32s({-1}), " }"));
      EXPECT_EQ(
          ValueOf(BeginCall<v1::PartResponse>(*service_, "Shard/SendPart", part).get()).outcome(),
          v1::PartResponse::APPLIED);
      EXPECT_EQ(FloatsOf(Lookup("t", {0}).outputs(0))[0], step * kRanks * kIds);
    }
  }

  // Adds 1 to row 1 of "t", and to a new row of "k".
  void UpdateAlone(int32_t key) {
    const std::string one = Float32s({-1});
    Ask<v1::UpdateRequest, v1::UpdateResponse>(
        "Shard/Update", StrCat("tables { table { name: 't' } } tables { table { name: 'k' } } ",
                               "features { ids ", Int32s({1}), " } features { table: 1 ids ",
                               Int32s({key}), " } gradients ", one, " gradients ", one));
  }

  void Save(int number) {
    const std::string lease = StrCat("lease: ", number);
    while (!Ask<v1::PauseRequest, v1::PauseResponse>("Checkpoints/Pause", lease).done()) continue;
    const std::string save = StrCat(lease, " id: ", number);
    while (!Ask<v1::SaveRequest, v1::SaveResponse>("Checkpoints/Save", save).progress().done()) {
    }
    Ask<v1::ResumeRequest, v1::ResumeResponse>("Checkpoints/Resume", lease);
  }

  void UploadAndDownload(int number) {
    std::vector<Pending<v1::UploadResponse>> stripes;
    for (const int offset : {0, 4}) {
      stripes.push_back(BeginCall<v1::UploadResponse>(
          *service_, "Shard/Upload",
          Parse<v1::UploadRequest>(StrCat("transfer: ", number, " size: 8 offset: ", offset,
                                          R"( payload: '\0\0\0\0')"))));
    }
    for (const auto& stripe : stripes) EXPECT_OK(stripe.get());
    const auto reply = Ask<v1::LookupRequest, v1::LookupResponse>(
        "Shard/Lookup",
        StrCat("tables { name: 'k' } features { ids { dtype: INT64 size: 8 } } ",
               "envelope { size: 8 reply_by_download: true transfer: ", number, "}"));
    Ask<v1::DownloadRequest, v1::DownloadResponse>(
        "Shard/Download",
        StrCat("transfer: ", reply.envelope().transfer(), " size: ", reply.envelope().size()));
  }

  Disk disk_;
  Shard shard_{{0, 1}, ValueOf(kernels::OpenBackend("cpu", 2)), {}, [](const absl::Status&) {}};
  prometheus::Registry registry_;
  const std::unique_ptr<Service> service_ =
      ValueOf(Service::Start({.checkpoint_dir = kRoot, .files = &disk_}, shard_, registry_));
};

TEST_F(ConcurrencyTest, NoUpdateIsLostOrRepeatedAmongEveryKindOfCaller) {
  Create("name: 't' rows: 2");
  Create("name: 'k' keys { capacity: 16 when_full: EVICT_LEAST_RECENT }");
  std::atomic<int> lone_updates = 0;
  {
    std::vector<std::jthread> others;
    const auto repeat = [&](const std::function<void(int)>& act) {
      others.emplace_back([act](const std::stop_token& stop) {
        for (int number = 1; number == 1 || !stop.stop_requested(); ++number) act(number);
      });
    };
    for (int i = 0; i < 2; ++i) repeat([&](int /*number*/) { UpdateAlone(++lone_updates); });
    repeat([&](int number) { Save(number); });
    repeat([&](int number) { UploadAndDownload(number); });
    repeat([&](int /*number*/) {
      Create("name: 'passing' rows: 100");
      Lookup("passing", {1});
      Ask<v1::DropTableRequest, v1::DropTableResponse>("Shard/DropTable",
                                                       "table { name: 'passing' }");
    });
    repeat([&](int /*number*/) {
      EXPECT_FALSE(service_->metrics().Collect().empty());
      Ask<v1::GetShardInfoRequest, v1::ShardInfo>("Shard/GetShardInfo", "");
      service_->Expire(Clock::now());
      shard_.Housekeep(std::chrono::seconds(0));
    });
    std::vector<std::jthread> ranks;
    for (int rank = 0; rank < kRanks; ++rank) ranks.emplace_back([this, rank] { Train(rank); });
  }
  EXPECT_EQ(FloatsOf(Lookup("t", {0}).outputs(0))[0], kSteps * kRanks * kIds);
  EXPECT_EQ(FloatsOf(Lookup("t", {1}).outputs(0))[0], lone_updates);
  service_->Drain();
  EXPECT_OK(service_->SaveState());
}

}  // namespace
}  // namespace embedshard::server
