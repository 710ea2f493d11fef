// What a client meets past each of a server's limits. docs/operations.md lists them.

#include <atomic>
#include <future>
#include <latch>

#include "absl/strings/str_cat.h"
#include "embedshard/client/writer.h"
#include "embedshard/v1/shard.pb.h"
#include "tests/end_to_end/fixture.h"
#include "tests/security/raw_client.h"

namespace embedshard {
namespace {

using std::chrono::milliseconds;
using testing::Each;

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kDim = 64;
constexpr int64_t kRowsInAMiB = kMiB / (kDim * 4);
constexpr char kLookupBytes[] = R"(embedshard_in_flight_bytes{kind="lookup"})";
constexpr char kUpdateBytes[] = R"(embedshard_in_flight_bytes{kind="update"})";

// A row's weights count the steps that have named it.
Table NewCounter(const Fleet& fleet) {
  return ValueOf(fleet.CreateTable({.name = "t",
                                    .rows = 2 * kRowsInAMiB,
                                    .dim = kDim,
                                    .optimizer = Optimizer::Sgd(1),
                                    .sharding = Sharding::kRows,
                                    .init = Initializer::Constant(0)}));
}

absl::Status Count(const Table& table, const Ids& ids) {
  return table.Update({ids}, ViewOf(Floats(ids.size() * kDim, -1), kDim));
}

absl::Status Count(const Fleet& fleet, const std::vector<SavedFeature>& saved, int64_t ids) {
  const Floats gradient(ids * kDim, -1);
  return fleet.Update(saved, {{ViewOf(gradient, kDim)}});
}

absl::StatusOr<std::vector<SavedFeature>> Keep(const Fleet& fleet, const Table& table,
                                               const Ids& ids) {
  Floats rows(ids.size() * kDim);
  std::vector<SavedFeature> saved;
  ES_RETURN_IF_ERROR(fleet.Lookup({{{table, {ids}}}}, {{ViewOf(rows, kDim)}}, &saved));
  return saved;
}

// Sends the first bytes of a payload, whose rest never comes.
absl::Status BeginUpload(const RawClient& client, int64_t size, uint64_t writer = 0,
                         int64_t sent = 16) {
  v1::UploadRequest request;
  request.set_transfer(NewWriterId());
  request.set_size(size);
  request.set_writer(writer);
  request.set_payload(std::string(sent, '\0'));
  return client.Call("/embedshard.v1.Shard/Upload", request).status();
}

absl::Status LookUpUnchecked(const RawClient& client, int64_t ids, char each_byte) {
  v1::LookupRequest request;
  request.add_tables()->set_name("t");
  v1::Tensor& tensor = *request.add_features()->mutable_ids();
  tensor.set_dtype(v1::INT32);
  tensor.set_data(std::string(4 * ids, each_byte));
  return client.Call("/embedshard.v1.Shard/Lookup", request).status();
}

TEST(LimitsTest, TooLargeAMessageIsRefusedByTheClientAndByTheShard) {
  const LocalFleet servers(1, "cpu", {absl::StrCat("--max_message_bytes=", kMiB)});
  const Fleet fleet = servers.Connect();
  const Table table = NewCounter(fleet);
  const Ids ids = Iota(kRowsInAMiB + 1);
  EXPECT_FAILS(Keep(fleet, table, ids), kResourceExhausted, "--max_message_bytes");
  EXPECT_FAILS(Count(table, ids), kResourceExhausted, "--max_message_bytes");

  const RawClient raw(servers.address(0));
  EXPECT_FAILS(LookUpUnchecked(raw, kRowsInAMiB + 1, 0), kResourceExhausted, "--max_message_bytes");
  EXPECT_FAILS(BeginUpload(raw, kMiB + 1), kResourceExhausted, "--max_message_bytes");
  EXPECT_FAILS(BeginUpload(raw, kMiB, 0, kMiB), kResourceExhausted, "larger than max");
  EXPECT_THAT(WeightsOf(table, ids), Each(0)) << "a read goes in pieces that fit";
}

TEST(LimitsTest, APayloadOfTheLargestSizeGoesByGrpcAsByLanes) {
  const LocalFleet servers(1, "cpu", {absl::StrCat("--max_message_bytes=", kMiB)});
  const Ids ids(kMiB / 4 - 8, 0);
  const Ids offsets = {0, std::ssize(ids)};
  for (const bool lanes : {true, false}) {
    const Table table = NewCounter(servers.Connect({.lanes = lanes}));
    EXPECT_THAT(LookUp(table, {ids, offsets, Pooling::kSum, {}, false, false}), Each(0));
  }
}

TEST(LimitsTest, RowsThatTheLookupsHaveNoRoomForDoNotComeWithAStep) {
  const LocalFleet servers(1, "cpu",
                           {absl::StrCat("--max_bytes_in_flight=", kMiB), "--transfer_timeout=1h"});
  const Fleet fleet = servers.Connect();
  const Table table = NewCounter(fleet);
  const Ids ids = Iota(kRowsInAMiB);
  ASSERT_OK(BeginUpload(RawClient(servers.address(0)), kMiB / 2));
  const Prefetched next = ValueOf(fleet.PrefetchExact({{{table, {ids}}}}, {{DType::kFloat32}}));
  ASSERT_OK(Count(table, ids));
  EXPECT_EQ(fleet.statistics().received_bytes, 0);
}

TEST(LimitsTest, TooLargeAnUpdateChangesNoShard) {
  for (const auto& [flag, limit] :
       {std::pair{"--max_update_ids", kRowsInAMiB - 1}, {"--max_update_bytes", kMiB}}) {
    const LocalFleet servers(2, "cpu", {absl::StrCat(flag, "=", limit)});
    const Table table = NewCounter(servers.Connect());
    const Ids ids = Iota(2 * kRowsInAMiB);
    const absl::Status status = Count(table, ids);
    EXPECT_FAILS(status, kResourceExhausted, flag);
    EXPECT_FALSE(MayHaveBeenApplied(status));
    EXPECT_THAT(WeightsOf(table, ids), Each(0));
    EXPECT_OK(Count(table, Iota(kRowsInAMiB)));
  }
}

TEST(LimitsTest, ATableTooManyIsRefusedUntilOneIsDropped) {
  const LocalFleet servers(2, "cpu", {"--max_tables=1"});
  const Fleet fleet = servers.Connect();
  ASSERT_OK(fleet.CreateTable({"a", 10, 4}));
  EXPECT_FAILS(fleet.CreateTable({"b", 10, 4}), kResourceExhausted, "--max_tables");
  EXPECT_OK(fleet.CreateTable({"a", 10, 4}));
  ASSERT_OK(fleet.DropTable("a"));
  EXPECT_OK(fleet.CreateTable({"b", 10, 4}));
}

TEST(LimitsTest, AnUpdateWhoseTicketWasForgottenSendsItsIds) {
  constexpr int kLookups = 40;  // Each ticket takes over 110 KiB.
  const LocalFleet servers(1, "cpu", {absl::StrCat("--max_ticket_bytes=", 4 * kMiB)});
  const Fleet fleet = servers.Connect();
  const Table table = NewCounter(fleet);
  const Ids ids = Iota(kRowsInAMiB);
  std::vector<std::vector<SavedFeature>> lookups(kLookups);
  for (auto& saved : lookups) saved = ValueOf(Keep(fleet, table, ids));
  EXPECT_LE(servers.Metric("embedshard_ticket_bytes"), 4 * kMiB);
  for (const auto& saved : lookups) ASSERT_OK(Count(fleet, saved, kRowsInAMiB));
  EXPECT_THAT(WeightsOf(table, ids), Each(kLookups));
  const double resent =
      servers.Metric(R"(embedshard_requests_total{code="OUT_OF_RANGE",method="SendPart"})");
  EXPECT_THAT(resent, testing::AllOf(testing::Gt(0), testing::Lt(kLookups)));
}

TEST(LimitsTest, LookupsThatFillTheShardTurnLookupsAwayButNotUpdates) {
  const LocalFleet servers(1, "cpu",
                           {absl::StrCat("--max_bytes_in_flight=", kMiB), "--transfer_timeout=1h"});
  const Fleet fleet = servers.Connect({.retry_timeout = milliseconds(0)});
  const Table table = NewCounter(fleet);
  EXPECT_OK(Keep(fleet, table, Iota(2 * kRowsInAMiB))) << "one call alone may pass the limit";
  ASSERT_TRUE(Eventually([&] { return servers.Metric(kLookupBytes) == 0; }));
  ASSERT_OK(BeginUpload(RawClient(servers.address(0)), kMiB));
  EXPECT_FAILS(Keep(fleet, table, {1}), kUnavailable, "--max_bytes_in_flight");
  EXPECT_OK(Count(table, {1}));
}

TEST(LimitsTest, AnUnfinishedUpdateTooManyIsTurnedAwayButNotTheRestOfOneThatHasBegun) {
  const LocalFleet servers(1, "cpu", {"--max_unfinished_updates=1"});
  const Fleet fleet = servers.Connect({.retry_timeout = milliseconds(0)});
  const Table table = NewCounter(fleet);
  WriterOptions options{.id = NewWriterId(), .world_size = 2, .tables = {table}};
  const Floats gradient(kDim, -1);
  const auto step = [&](const Writer& writer) {
    return writer.Step(ValueOf(Keep(fleet, table, {1})), {{ViewOf(gradient, kDim)}}).status();
  };
  auto first = std::async(std::launch::async, step, ValueOf(Writer::Open(fleet, options)));
  ASSERT_TRUE(Eventually([&] { return servers.Metric("embedshard_waiting_parts") == 1; }));
  EXPECT_FAILS(Count(table, {1}), kUnavailable, "--max_unfinished_updates");

  options.rank = 1;
  EXPECT_OK(step(ValueOf(Writer::Open(fleet, options))));
  EXPECT_OK(first.get());
  EXPECT_THAT(WeightsOf(table, {1}), Each(1));
}

TEST(LimitsTest, AClientWaitsOutTheRoomThatAVanishedOneHeld) {
  const LocalFleet servers(
      1, "cpu", {absl::StrCat("--max_bytes_in_flight=", kMiB), "--transfer_timeout=300ms"});
  const Table table = NewCounter(servers.Connect({.retry_timeout = kPatience}));
  ASSERT_OK(BeginUpload(RawClient(servers.address(0)), kMiB, NewWriterId()));
  ASSERT_OK(Count(table, {1}));
  ASSERT_OK(BeginUpload(RawClient(servers.address(0)), kMiB));
  EXPECT_THAT(LookUp(table, {Ids{1}}), Each(1));
}

TEST(LimitsTest, AConnectionTooManyIsClosedUntilAnotherGoes) {
  const LocalFleet servers(1, "cpu", {"--max_connections=2"});
  const Fleet first = servers.Connect();
  std::optional<Fleet> second = servers.Connect();
  EXPECT_FAILS(Fleet::Connect({servers.addresses(), {}, milliseconds(300)}), kUnavailable,
               "no shard answered");
  EXPECT_TRUE(
      Eventually([&] { return servers.Metric("embedshard_refused_connections_total") > 0; }));
  EXPECT_OK(first.ListTables());
  second.reset();
  EXPECT_OK(servers.Connect().ListTables());
}

TEST(LimitsTest, PayloadsGoOverTheNetworkWhenNoMoreMayBeShared) {
  for (const int64_t limit : {int64_t{0}, 64 * kMiB}) {
    const LocalFleet servers(1, "cpu",
                             {"--share_memory", absl::StrCat("--max_shared_bytes=", limit)});
    {
      const Fleet fleet = servers.Connect();
      const Table table = NewCounter(fleet);
      ASSERT_OK(Count(table, Iota(kRowsInAMiB)));
      EXPECT_THAT(LookUp(table, {Iota(kRowsInAMiB)}), Each(1));
      EXPECT_EQ(fleet.statistics().shared_bytes > 0, limit > 0);
    }
    EXPECT_TRUE(Eventually([&] { return servers.Metric("embedshard_shared_memory_bytes") == 0; }));
  }
}

TEST(LimitsTest, Of64ClientsTheGoodAreServedExactlyOnceWhileOthersStallVanishOrErr) {
  constexpr int kOfEachKind = 16;
  constexpr int kRounds = 4;
  constexpr int64_t kLimit = 4 * kMiB;
  const LocalFleet servers(2, "cpu",
                           {absl::StrCat("--max_bytes_in_flight=", kLimit),
                            absl::StrCat("--max_ticket_bytes=", kMiB), "--transfer_timeout=200ms"});
  const Table counter = NewCounter(servers.Connect({.retry_timeout = kPatience}));
  const Ids ids = Iota(kRowsInAMiB);

  const auto train = [&](int /*client*/) {
    const Fleet fleet = servers.Connect({.retry_timeout = kPatience, .connections = 2});
    const Table table = ValueOf(fleet.OpenTable("t"));
    for (int round = 0; round < kRounds; ++round) {
      EXPECT_OK(Count(fleet, ValueOf(Keep(fleet, table, ids)), kRowsInAMiB));
    }
  };
  const auto stall = [&](int client) {
    const RawClient raw(servers.address(client % 2));
    for (int round = 0; round < kRounds; ++round) {
      const absl::Status status = BeginUpload(raw, kMiB, round % 2 == 0 ? NewWriterId() : 0);
      EXPECT_TRUE(status.ok() || absl::IsUnavailable(status)) << status;
    }
  };
  // It leaves a ticket, and a part whose other rank never comes.
  const auto vanish = [&](int client) {
    std::atomic<int> patience = INT32_MAX;
    const Fleet fleet =
        servers.Connect({.retry_timeout = kPatience, .connections = 2, .interrupted = [&] {
                           return --patience < 0;
                         }});
    const Table table = ValueOf(fleet.OpenTable("t"));
    const Writer writer = ValueOf(Writer::Open(fleet, {.id = NewWriterId(),
                                                       .world_size = 2,
                                                       .tables = {table},
                                                       .job = absl::StrCat("job-", client),
                                                       .timeout = milliseconds(500)}));
    EXPECT_OK(Keep(fleet, table, ids));
    const std::vector<SavedFeature> saved = ValueOf(Keep(fleet, table, {1}));
    const Floats gradient(kDim, -1);
    patience = 2;
    EXPECT_FALSE(writer.Step(saved, {{ViewOf(gradient, kDim)}}).ok());
  };
  const auto err = [&](int client) {
    const RawClient raw(servers.address(client % 2));
    for (int round = 0; round < kRounds; ++round) {
      const absl::Status status = LookUpUnchecked(raw, 100, '\x7f');
      EXPECT_TRUE(absl::IsInvalidArgument(status) || absl::IsUnavailable(status)) << status;
      EXPECT_FAILS(BeginUpload(raw, int64_t{1} << 60), kResourceExhausted, "--max_message_bytes");
    }
  };

  std::latch start(4 * kOfEachKind);
  std::vector<std::future<void>> clients;
  for (int client = 0; client < kOfEachKind; ++client) {
    for (const auto& kind : std::vector<std::function<void(int)>>{train, stall, vanish, err}) {
      clients.push_back(std::async(std::launch::async, [&start, kind, client] {
        start.arrive_and_wait();
        kind(client);
      }));
    }
  }
  // Each sum is over two shards.
  for (std::future<void>& client : clients) {
    while (client.wait_for(milliseconds(50)) != std::future_status::ready) {
      EXPECT_LE(servers.Metric(kLookupBytes), 2 * kLimit);
      EXPECT_LE(servers.Metric("embedshard_ticket_bytes"), 2 * kMiB);
      EXPECT_LE(servers.Metric("embedshard_scratch_memory_bytes"), 2 * 8 * kLimit);
    }
    client.get();
  }
  EXPECT_THAT(WeightsOf(counter, ids), Each(kOfEachKind * kRounds));
  for (const char* held : {kLookupBytes, kUpdateBytes, "embedshard_waiting_parts"}) {
    EXPECT_TRUE(Eventually([&] { return servers.Metric(held) == 0; })) << held;
  }
}

}  // namespace
}  // namespace embedshard
