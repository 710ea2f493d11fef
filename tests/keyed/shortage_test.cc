// One shard of two runs short of memory. It may refuse only what the other has not applied.
#include <atomic>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "base/status_macros.h"
#include "embedshard/v1/sharing.pb.h"
#include "tests/server/deferred_shard.h"
#include "wire/local/sharing_socket.h"
#include "wire/tensor_codec.h"

namespace embedshard::server {
namespace {

using harness::ValueOf;
using testing::Each;
using testing::HasSubstr;
using Ids = std::vector<int64_t>;
using Text = const std::string&;
using Reply = v1::PartResponse;

constexpr char kEvicting[] = "keys { capacity: 1000000 when_full: EVICT_LEAST_RECENT }";

// Table "t" has rows of one 0, under SGD at a rate of 1. Every gradient is 1.
class ShortageTest : public testing::Test, public DeferredShard {
 public:
  ShortageTest() : DeferredShard({0, 2}) {
    service = ValueOf(Service::Start({.share_memory = true}, shard, registry_));
  }
  ~ShortageTest() override {
    service.reset();
    Limit(nullptr);
  }

  v1::TableInfo Create(Text fields, Text name = "t") {
    return ValueOf(Ask<v1::CreateTableRequest, v1::TableInfo>(
        "CreateTable",
        absl::StrCat("definition { name: '", name, "' dim: 1 sharding: ROWS ", fields,
                     " init { constant: 0 } optimizer { kind: SGD lr: 1 } }")));
  }
  TablePartition& table() { return *ValueOf(shard.Find("t", 0)); }

  // The shard's own threads allocate only while they hold the device.
  void Limit(const std::function<bool(size_t, kernels::Memory)>& may_allocate) {
    Timing timing;
    EXPECT_OK(shard.Hold({}, timing, [&](wire::Work& /*work*/) {
      backend->may_allocate = may_allocate;
      return absl::OkStatus();
    }));
  }

  // The next ids that this shard holds.
  Ids NewIds(size_t count) {
    Ids ids;
    for (; ids.size() < count; ++next_id_) {
      if (table().placement().PartitionOf(next_id_) == 0) ids.push_back(next_id_);
    }
    return ids;
  }

  Floats Weights(const Ids& ids) {
    const auto rows = Ask<v1::ReadRowsRequest, v1::ReadRowsResponse>(
        "ReadRows", "table { name: 't' } ids " + Int64s(ids));
    return FloatsOf(ValueOf(rows).fields(0).values());
  }

  absl::StatusOr<uint64_t> Ticket(const Ids& ids) {
    const auto reply = Ask<v1::LookupRequest, v1::LookupResponse>(
        "Lookup", "want_ticket: true tables { name: 't' } features { ids " + Int64s(ids) + " }");
    ES_RETURN_IF_ERROR(reply.status());
    return reply->ticket();
  }

  static std::string Update(const Ids& ids, uint64_t ticket = 0) {
    return absl::StrCat("reduction: SUM update { tables { table { name: 't' } } features { ",
                        ticket != 0 ? absl::StrCat("ticket: ", ticket) : "ids " + Int64s(ids),
                        " } gradients ", Float32s(Floats(ids.size(), 1)), " }");
  }

  void Open(int ranks) {
    for (int rank = 0; rank < ranks; ++rank) {
      EXPECT_OK((Ask<v1::OpenWriterRequest, v1::OpenWriterResponse>(
          "OpenWriter", absl::StrCat("writer: 1 nonce: 1 timeout_ms: 200000 tables { name: 't' } ",
                                     "rank: ", rank, " world_size: ", ranks))));
    }
  }

  // Sends a part for each rank, and returns what the first is told.
  absl::StatusOr<Reply> Step(int number, const std::vector<std::string>& parts) {
    std::vector<Pending<Reply>> calls;
    for (const std::string& part : parts) {
      const std::string address =
          absl::StrCat("writer: 1 number: ", number, " rank: ", calls.size());
      calls.push_back(Begin<Reply>("SendPart", Parse<v1::PartRequest>(address + " " + part)));
    }
    for (const Pending<Reply>& call : calls)
      EXPECT_EQ(call.get().status(), calls[0].get().status());
    return calls[0].get();
  }

 private:
  prometheus::Registry registry_;
  int64_t next_id_ = 0;
};

enum class Carrier : uint8_t { kTensors, kPayload, kStripes, kSharedBuffer };

class CarrierShortageTest : public ShortageTest, public testing::WithParamInterface<Carrier> {
 public:
  static constexpr int64_t kIds = 6000;  // Too many for the payload to stay in host memory.

  // Sends a lone writer's part. With ids, it moves them and their gradients into a payload.
  absl::StatusOr<Reply> Send(v1::PartRequest::Kind kind, const Ids& ids) {
    auto part = Parse<v1::PartRequest>(ids.empty() ? "" : Update(ids));
    part.MergeFrom(Parse<v1::PartRequest>(absl::StrCat("alone: true writer: 1 number: ", number_)));
    part.set_kind(kind);
    if (!ids.empty() && GetParam() != Carrier::kTensors) ES_RETURN_IF_ERROR(Carry(part));
    const absl::StatusOr<Reply> reply = Begin<Reply>("SendPart", part).get();
    if (reply.ok()) ++number_;
    return reply;
  }

  // Lets `allowed` allocations succeed, and sends the part again if it is told to.
  Reply SendWhileShort(v1::PartRequest::Kind kind, const Ids& ids, int allowed, bool& met) {
    shard.Housekeep(std::chrono::seconds(0));
    std::atomic<int> left = allowed;
    Limit([&](size_t /*bytes*/, kernels::Memory /*memory*/) { return --left >= 0; });
    const int64_t step = table().counters().step;
    const absl::StatusOr<Reply> reply = Send(kind, ids);
    Limit(nullptr);
    met |= left < 0;
    if (reply.ok()) return *reply;
    EXPECT_FAILS(reply, kUnavailable, "memory is short");
    EXPECT_EQ(table().counters().step, step);
    return ValueOf(Send(kind, ids));
  }

 private:
  absl::Status Carry(v1::PartRequest& part) {
    std::string payload;
    v1::UpdateRequest& update = *part.mutable_update();
    for (v1::Tensor* tensor :
         {update.mutable_features(0)->mutable_ids(), update.mutable_gradients(0)}) {
      tensor->set_offset(std::ssize(payload));
      tensor->set_size(std::ssize(tensor->data()));
      payload += tensor->data();
      payload.resize(wire::Aligned(std::ssize(payload)));
      tensor->clear_data();
    }
    part.mutable_envelope()->set_size(std::ssize(payload));
    if (GetParam() == Carrier::kPayload) part.set_payload(payload);
    if (GetParam() == Carrier::kSharedBuffer) part.mutable_envelope()->set_buffer(Share(payload));
    if (GetParam() != Carrier::kStripes) return absl::OkStatus();
    auto upload =
        Parse<v1::UploadRequest>(absl::StrCat("transfer: 7 writer: 1 size: ", payload.size()));
    upload.set_payload(payload);
    part.mutable_envelope()->set_transfer(7);
    return Begin<v1::UploadResponse>("Upload", upload).get().status();
  }

  uint64_t Share(const std::string& payload) {
    const auto info = ValueOf(Ask<v1::GetShardInfoRequest, v1::ShardInfo>("GetShardInfo", ""));
    socket_ = wire::ConnectForSharing(info.sharing_socket());
    v1::BufferRequest request;
    request.set_allocate(std::ssize(payload));
    EXPECT_TRUE(wire::SendPacket(socket_, {request.SerializeAsString(), Descriptor()}));
    const wire::Packet packet = wire::ReceivePacket(socket_).value_or(wire::Packet());
    v1::BufferGrant grant;
    EXPECT_TRUE(grant.ParseFromString(packet.message));
    const kernels::Buffer mapped = ValueOf(wire::MapSealedMemory(packet.memory, grant.size()));
    std::memcpy(mapped.data(), payload.data(), payload.size());
    return grant.buffer();
  }

  int64_t number_ = 1;
  Descriptor socket_;
};

TEST_P(CarrierShortageTest, WhicheverAllocationFailsAPartIsAppliedOnceOrRefusedWhenStaged) {
  using Part = v1::PartRequest;
  for (const Part::Kind kind : {Part::APPLY, Part::STAGE, Part::COMMIT}) {
    bool met = true;
    for (int allowed = 0; met && !HasFailure(); ++allowed) {
      SCOPED_TRACE(absl::StrCat(Part::Kind_Name(kind), " after ", allowed, " allocations"));
      met = false;
      Create(
          "keys { capacity: 9000 when_full: EVICT_LEAST_RECENT time_to_live: 5 } gpu_budget_bytes: "
          "900");
      const Ids ids = NewIds(kIds);
      if (kind == Part::COMMIT) {
        ASSERT_EQ(ValueOf(Send(Part::STAGE, ids)).outcome(), Reply::STAGED);
      }
      Reply reply = SendWhileShort(kind, kind == Part::COMMIT ? Ids() : ids, allowed, met);
      if (reply.outcome() == Reply::STAGED) reply = ValueOf(Send(Part::COMMIT, {}));
      const bool applied = reply.outcome() == Reply::APPLIED;
      EXPECT_TRUE(applied || kind == Part::STAGE) << reply.error_message();
      EXPECT_EQ(table().counters().step, applied ? 1 : 0);
      const Floats weights = Weights(ids);
      EXPECT_EQ(std::ranges::count(weights, -1), table().counters().rows);
      EXPECT_EQ(table().counters().rows >= 4500, applied);
      Timing timing;
      ASSERT_OK(shard.Drop("t", 0, false, timing));
    }
  }
  EXPECT_EQ(failures, 0);
}

INSTANTIATE_TEST_SUITE_P(, CarrierShortageTest,
                         testing::Values(Carrier::kTensors, Carrier::kPayload, Carrier::kStripes,
                                         Carrier::kSharedBuffer));

TEST_F(ShortageTest, AllRanksSendACommitAgainAndItsScaleCountsOnce) {
  Create("rows: 10");
  Open(2);
  const Ids ids = NewIds(1);
  const std::string stage = "kind: STAGE " + Update(ids);
  const std::string commit =
      "kind: COMMIT update { tables { table { name: 't' } gradient_scale: 3 } }";
  ASSERT_EQ(ValueOf(Step(1, {stage, stage})).outcome(), Reply::STAGED);
  backend->next_apply = absl::ResourceExhaustedError("no scratch");
  EXPECT_FAILS(Step(2, {commit, commit}), kUnavailable, "no scratch");
  EXPECT_THAT(Weights(ids), Each(0));
  EXPECT_EQ(ValueOf(Step(2, {commit, commit})).outcome(), Reply::APPLIED);
  EXPECT_THAT(Weights(ids), Each(-6));
}

TEST_F(ShortageTest, TheRanksLookupsGrowATableForTheirUpdate) {
  Create("keys { capacity: 1000000 when_full: EVICT_LEAST_RECENT admit_after: 2 }");
  Open(4);
  std::vector<std::string> parts;
  for (int rank = 0; rank < 4; ++rank) {
    const Ids ids = NewIds(2000);
    const uint64_t ticket = ValueOf(Ticket(ids));
    ASSERT_NE(ticket, 0);
    parts.push_back(Update(ids, ticket));
  }
  const int64_t bytes = table().memory_bytes();
  EXPECT_EQ(ValueOf(Step(1, parts)).outcome(), Reply::APPLIED);
  EXPECT_EQ(table().memory_bytes(), bytes);
  EXPECT_EQ(table().counters().promised_keys, 0);
}

TEST_F(ShortageTest, LookupsThatNoUpdateFollowsStopGettingRoom) {
  Create(kEvicting);
  for (int lookup = 0; lookup < 20; ++lookup) ASSERT_OK(Ticket(NewIds(2000)));
  EXPECT_EQ(ValueOf(Ticket(NewIds(2000))), 0);
  EXPECT_LE(table().storage().keys->slots(), 8 * 2000);
}

TEST_F(ShortageTest, OneRankCanHaveAStepStagedIfAllAllowIt) {
  Create(kEvicting);
  Open(2);
  const Ids ids = NewIds(1);
  const std::string apply = "may_stage: true " + Update(ids);
  EXPECT_EQ(ValueOf(Step(1, {apply, "kind: STAGE " + apply})).outcome(), Reply::STAGED);
  EXPECT_EQ(ValueOf(Step(2, {"kind: COMMIT", "kind: COMMIT"})).outcome(), Reply::APPLIED);
  EXPECT_THAT(ValueOf(Step(3, {apply, "kind: STAGE " + Update(ids)})).error_message(),
              HasSubstr("disagree"));
  EXPECT_THAT(Weights(ids), Each(-2));
}

TEST_F(ShortageTest, ACacheThatCannotGrowEvictsInstead) {
  Create("rows: 4000000 gpu_budget_bytes: 7000000");
  Open(1);
  const Ids first = NewIds(20'000);
  ASSERT_OK(Step(1, {Update(first)}));
  const int64_t bytes = table().memory_bytes();
  // Growth needs memory to spare, which is all that this refuses.
  Limit([](size_t bytes, kernels::Memory /*memory*/) { return bytes < 16 << 20; });
  for (int number = 2; number < 6; ++number) {
    EXPECT_EQ(ValueOf(Step(number, {Update(NewIds(20'000))})).outcome(), Reply::APPLIED);
  }
  EXPECT_EQ(table().memory_bytes(), bytes);
  EXPECT_THAT(Weights(first), Each(-1));
}

TEST_F(ShortageTest, MakingRoomForAWriteChangesNoRow) {
  Create("keys { capacity: 20000 }");
  const auto make_room = [&](int64_t after, Text more = "") {
    return Ask<v1::WriteRowsRequest, v1::WriteRowsResponse>(
        "WriteRows", absl::StrCat("table { name: 't' } ids ", Int64s(NewIds(10)),
                                  " make_room_after: ", after, more));
  };
  EXPECT_EQ(ValueOf(make_room(9000)).new_ids(), 10);
  EXPECT_GE(table().storage().keys->spare(), 9010);
  EXPECT_FAILS(make_room(11'000), kResourceExhausted, "it is full");
  EXPECT_FAILS(make_room(-1), kInvalidArgument, "make_room_after is -1");
  EXPECT_FAILS(make_room(INT64_MAX), kInvalidArgument, "want 0 to");
  EXPECT_FAILS(make_room(0, " fields {}"), kInvalidArgument, "no fields");
  EXPECT_EQ(table().counters().rows, 0);
  EXPECT_FALSE(table().counters().changed);
}

}  // namespace
}  // namespace embedshard::server
