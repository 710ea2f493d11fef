// A lane is as closed as gRPC. docs/security.md has the rules, and lane.proto the frames.

#include <functional>
#include <set>

#include "absl/strings/str_cat.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "embedshard/v1/shard.pb.h"
#include "tests/end_to_end/fixture.h"
#include "tests/security/access_fixture.h"
#include "tests/security/raw_lane.h"
#include "wire/limits.h"

namespace embedshard {
namespace {

using testing::Each;

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kDim = 64;
constexpr int64_t kRowBytes = 4 * kDim;
constexpr char kHeld[] = R"(embedshard_in_flight_bytes{kind="lookup"})";

Table Zeros(const Fleet& fleet) {
  return ValueOf(fleet.CreateTable(
      {"t", 4096, kDim, Optimizer::Sgd(1), {}, {}, {}, Initializer::Constant(0)}));
}

void Describe(v1::DataType dtype, int64_t offset, int64_t size, v1::Tensor& tensor) {
  tensor.set_dtype(dtype);
  tensor.set_offset(offset);
  tensor.set_size(size);
}

// Of row 0, that many times.
RawFrame Lookup(int64_t ids = 1) {
  v1::LookupRequest request;
  request.add_tables()->set_name("t");
  Describe(v1::INT32, 0, 4 * ids, *request.add_features()->mutable_ids());
  request.mutable_envelope()->set_size(4 * ids);
  return {"Shard/Lookup", request, std::string(4 * ids, '\0'), wire::Aligned(ids * kRowBytes)};
}

// Adds 1 to row 0.
RawFrame Update() {
  v1::UpdateRequest request;
  request.add_tables()->mutable_table()->set_name("t");
  Describe(v1::INT32, 0, 4, *request.add_features()->mutable_ids());
  Describe(v1::FLOAT32, wire::kTensorAlignment, kRowBytes, *request.add_gradients());
  std::string payload(wire::kTensorAlignment, '\0');
  payload.append(reinterpret_cast<const char*>(Floats(kDim, -1).data()), kRowBytes);
  request.mutable_envelope()->set_size(std::ssize(payload));
  return {"Shard/Update", request, payload};
}

absl::Status Knock(const LocalFleet& servers, const Credentials& credentials) {
  ES_ASSIGN_OR_RETURN(RawLane lane, RawLane::Open(servers.address(0), credentials));
  v1::LookupRequest nothing;
  nothing.mutable_envelope();
  return lane.Call({"Shard/Lookup", nothing}).status();
}

using LaneAccessTest = AccessTest;

TEST_F(LaneAccessTest, AStepTakesLanesUnderMutualTlsAndATokenAndIsCountedAsByGrpc) {
  const LocalFleet servers(1, "cpu",
                           Tls(authority_.Issue()) + ClientAuthority(authority_) + Tokens());
  const Credentials credentials = Bearing(kToken, Showing(authority_.Issue()));
  const Ids ids = Iota(4096);
  std::vector<std::vector<double>> counts = {{0, 0, 0}};
  for (const bool lanes : {false, true}) {
    const Table table = Zeros(servers.Connect({.credentials = credentials, .lanes = lanes}));
    ASSERT_OK(table.Update({ids}, ViewOf(Floats(ids.size() * kDim, -1), kDim)));
    EXPECT_THAT(LookUp(table, {ids}), Each(lanes ? 2 : 1));
    EXPECT_EQ(servers.Metric("embedshard_lane_requests_total"), lanes ? 2 : 0);
    counts.push_back({servers.Metric(R"(embedshard_requests_total{code="OK",method="Lookup"})"),
                      servers.Metric(R"(embedshard_received_bytes_total{method="SendPart"})"),
                      servers.Metric(R"(embedshard_sent_bytes_total{method="Lookup"})")});
  }
  for (int i = 0; i < 3; ++i) {
    EXPECT_GT(counts[1][i], 0);
    EXPECT_NEAR(counts[2][i], 2 * counts[1][i], counts[1][i] / 1000);
  }
}

TEST_F(LaneAccessTest, BothEndsMustHaveTlsOrNeither) {
  const LocalFleet with(1, "cpu", Tls(authority_.Issue()));
  EXPECT_OK(Knock(with, Trusting(authority_)));
  EXPECT_FAILS(Knock(LocalFleet(1), Trusting(authority_)), kUnavailable, "");
  EXPECT_FAILS(Knock(with, Trusting(stranger_)), kUnavailable, "certificate verify failed");
}

TEST_F(LaneAccessTest, TheCertificateMustNameTheHostOrTheGivenServerName) {
  const LocalFleet servers(1, "cpu", Tls(authority_.Issue("DNS:shards.test")));
  Credentials credentials = Trusting(authority_);
  EXPECT_FAILS(Knock(servers, credentials), kUnavailable, "certificate verify failed");
  credentials.tls_server_name = "others.test";
  EXPECT_FAILS(Knock(servers, credentials), kUnavailable, "certificate verify failed");
  credentials.tls_server_name = "shards.test";
  EXPECT_OK(Knock(servers, credentials));
  LookUp(Zeros(servers.Connect({.credentials = credentials})), {Ids{1}});
  EXPECT_EQ(servers.Metric("embedshard_lane_requests_total"), 2);
}

TEST_F(LaneAccessTest, MutualTlsAdmitsOnlyCertificatesOfTheClientAuthorityWhichRotates) {
  const LocalFleet servers(1, "cpu", Tls(authority_.Issue()) + ClientAuthority(authority_));
  EXPECT_FAILS(Knock(servers, Trusting(authority_)), kUnavailable, "");
  EXPECT_FAILS(Knock(servers, Showing(stranger_.Issue())), kUnavailable, "");
  EXPECT_FAILS(Knock(servers, Showing(Identity::Authority("ours").Issue())), kUnavailable, "");
  EXPECT_OK(Knock(servers, Showing(authority_.Issue())));

  ClientAuthority(stranger_);
  EXPECT_TRUE(Eventually([&] { return Knock(servers, Showing(stranger_.Issue())).ok(); }));
  EXPECT_FAILS(Knock(servers, Showing(authority_.Issue())), kUnavailable, "");
}

TEST_F(LaneAccessTest, TheServersCertificateRotatesAndAnEmptiedOneStaysInUse) {
  const LocalFleet servers(1, "cpu", Tls(authority_.Issue()));
  Tls(stranger_.Issue());
  EXPECT_TRUE(Eventually([&] { return Knock(servers, Trusting(stranger_)).ok(); }));
  Write("server.crt", "");
  std::this_thread::sleep_for(std::chrono::milliseconds(1100));  // Until it reads the files again.
  EXPECT_OK(Knock(servers, Trusting(stranger_)));
}

TEST_F(LaneAccessTest, EveryMethodNeedsATokenAndAReadOnlyOneOpensWhatItDoesByGrpc) {
  const LocalFleet servers(1, "cpu", Tokens());
  RawLane lane = ValueOf(RawLane::Open(servers.address(0)));
  const RawClient grpc(servers.address(0), Bearing(kReadOnlyToken));
  v1::LookupRequest empty;
  empty.mutable_envelope();  // A lane needs one. To other requests, it is an unknown field.
  for (const auto* message : {v1::LookupRequest::descriptor(), v1::PauseRequest::descriptor()}) {
    const google::protobuf::ServiceDescriptor& service = *message->file()->service(0);
    for (int i = 0; i < service.method_count(); ++i) {
      const RawFrame frame(absl::StrCat(service.name(), "/", service.method(i)->name()), empty);
      SCOPED_TRACE(frame.head.path());
      EXPECT_FAILS(lane.Call(frame), kUnauthenticated, "bearer token");
      EXPECT_FAILS(lane.Call(frame.Bearing(kOtherToken)), kUnauthenticated, "bearer token");
      const absl::Status by_lane = lane.Call(frame.Bearing(kReadOnlyToken)).status();
      EXPECT_EQ(absl::IsPermissionDenied(by_lane),
                absl::IsPermissionDenied(grpc.Call(frame.head.path(), empty).status()))
          << by_lane;
    }
  }
  EXPECT_EQ(servers.Metric(R"(embedshard_requests_total{code="UNAUTHENTICATED",method="Lookup"})"),
            2);
}

TEST_F(LaneAccessTest, ATokenIsRevokedOnALaneThatIsOpen) {
  const LocalFleet servers(1, "cpu", Tokens());
  const Table table = Zeros(servers.Connect({.credentials = Bearing(kToken)}));
  RawLane lane = ValueOf(RawLane::Open(servers.address(0)));
  EXPECT_FAILS(lane.Call(Update().Bearing(kReadOnlyToken)), kPermissionDenied, "only look up");
  ASSERT_OK(lane.Call(Update().Bearing(kToken)));
  EXPECT_THAT(LookUp(table, {Iota(1)}), Each(1));

  Write("tokens", kOtherToken);
  EXPECT_TRUE(Eventually([&] { return !lane.Call(Lookup().Bearing(kToken)).ok(); }));
  EXPECT_FAILS(lane.Call(Update().Bearing(kToken)), kUnauthenticated, "bearer token");
  const Floats gradient(4096 * kDim, -1);
  EXPECT_FAILS(table.Update({Iota(4096)}, ViewOf(gradient, kDim)), kUnauthenticated, "token");
  const std::string row = ValueOf(lane.Call(Lookup().Bearing(kOtherToken)));
  EXPECT_EQ(*reinterpret_cast<const float*>(row.data()), 1);
}

TEST_F(LaneAccessTest, AFrameWithNoTokenTakesNoRoomAndAReadOnlyOneNoneOfTheUpdates) {
  const LocalFleet servers(1, "cpu", Tokens());
  const std::string start = Lookup(kMiB / 4).bytes().substr(0, 4096);
  RawLane stranger = ValueOf(RawLane::Open(servers.address(0)));
  RawLane known = ValueOf(RawLane::Open(servers.address(0)));
  ASSERT_OK(stranger.Send(start));
  RawFrame part = Lookup(kMiB / 2).Bearing(kReadOnlyToken);
  part.head.set_writer(1);
  ASSERT_OK(known.Send(part.bytes().substr(0, 4096)));
  EXPECT_TRUE(Eventually([&] { return servers.Metric(kHeld) > 0; }));
  EXPECT_EQ(servers.Metric(kHeld), 2 * kMiB);
}

TEST(LaneLimitsTest, TooLargeARequestOrReplyIsRefusedAndTheLaneGoesOn) {
  const LocalFleet servers(1, "cpu", {absl::StrCat("--max_message_bytes=", kMiB)});
  Zeros(servers.Connect());
  RawLane lane = ValueOf(RawLane::Open(servers.address(0)));
  EXPECT_FAILS(lane.Call(Lookup(kMiB / 4 + 1)), kResourceExhausted, "--max_message_bytes");
  EXPECT_FAILS(lane.Call(Lookup(kMiB / kRowBytes + 1)), kResourceExhausted, "--max_message_bytes");
  EXPECT_OK(lane.Call(Lookup(kMiB / kRowBytes - 1)));
}

TEST(LaneLimitsTest, AFrameThatStallsHoldsItsRoomUntilItIsCut) {
  for (const bool patient : {true, false}) {
    const LocalFleet servers(1, "cpu",
                             {absl::StrCat("--max_bytes_in_flight=", kMiB),
                              patient ? "--transfer_timeout=1h" : "--transfer_timeout=200ms"});
    Zeros(servers.Connect());
    RawLane stalled = ValueOf(RawLane::Open(servers.address(0)));
    RawLane other = ValueOf(RawLane::Open(servers.address(0)));
    ASSERT_OK(stalled.Send(Lookup(kMiB / 4).bytes().substr(0, 4096)));
    if (patient) {
      ASSERT_TRUE(Eventually([&] { return servers.Metric(kHeld) == kMiB; }));
      EXPECT_FAILS(other.Call(Lookup()), kUnavailable, "--max_bytes_in_flight");
    } else {
      EXPECT_FAILS(stalled.Receive(), kUnavailable, "the lane");
      EXPECT_TRUE(Eventually([&] { return other.Call(Lookup()).ok(); }));
    }
  }
}

TEST(LaneLimitsTest, AClientThatReadsNoReplyLosesItsRoom) {
  const LocalFleet servers(1, "cpu", {"--transfer_timeout=200ms"});
  Zeros(servers.Connect());
  RawLane deaf = ValueOf(RawLane::Open(servers.address(0)));
  ASSERT_OK(deaf.Send(Lookup(64 * kMiB / kRowBytes).bytes()));
  EXPECT_TRUE(Eventually([&] { return servers.Metric("embedshard_lanes") == 0; }));
  EXPECT_EQ(servers.Metric(kHeld), 0);
}

TEST(LaneLimitsTest, LanesCountAsConnectionsAndAClientMakesDoWithoutThem) {
  const LocalFleet servers(1, "cpu", {"--max_connections=2"});
  const Table table = Zeros(servers.Connect());
  const RawLane lane = ValueOf(RawLane::Open(servers.address(0)));
  EXPECT_FAILS(RawLane::Open(servers.address(0)), kUnavailable, "the lane");
  EXPECT_THAT(LookUp(table, {Iota(4096)}), Each(0));
  EXPECT_EQ(servers.Metric("embedshard_lane_requests_total"), 0);
}

TEST(LaneFrameTest, ABadFrameEndsItsLaneAndChangesNothing) {
  const LocalFleet servers(1);
  const Table table = Zeros(servers.Connect({.lanes = false}));
  std::vector<std::string> frames = {std::string(4, '\xff'), std::string("\2\0\0\0\xff\xff", 6)};
  using Head = v1::LaneRequest;
  for (const std::function<void(Head&)>& spoil : std::vector<std::function<void(Head&)>>{
           [](Head& head) { head.set_lanes(0); },
           [](Head& head) { head.set_lanes(wire::kMostLanes + 1); },
           [](Head& head) { head.set_place(-1); }, [](Head& head) { head.set_place(1); },
           [](Head& head) { head.set_payload_size(-1); },
           [](Head& head) { head.set_payload_size(int64_t{1} << 40); },
           [](Head& head) { head.set_reply_size(-1); },
           [](Head& head) { head.set_message_size(-1); },
           [](Head& head) { head.set_message_size(wire::kLargestLaneMessage + 1); },
           [](Head& head) { head.set_authorization(std::string(9000, 'x')); }}) {
    RawFrame frame = Update();
    spoil(frame.head);
    frames.push_back(frame.bytes());
  }
  for (const std::string& frame : frames) {
    RawLane lane = ValueOf(RawLane::Open(servers.address(0)));
    ASSERT_OK(lane.Send(frame));
    EXPECT_FAILS(lane.Receive(), kUnavailable, "the lane");
  }
  EXPECT_EQ(servers.Metric("embedshard_lane_requests_total"), 0);
  EXPECT_THAT(WeightsOf(table, {0}), Each(0));
}

TEST(LaneFrameTest, AFrameThatEndsEarlyChangesNothing) {
  const LocalFleet servers(1);
  const Table table = Zeros(servers.Connect({.lanes = false}));
  const std::string frame = Update().bytes();
  for (size_t size = frame.size() - 1; size < frame.size(); size -= 7) {
    ASSERT_OK(ValueOf(RawLane::Open(servers.address(0))).Send(frame.substr(0, size)));
  }
  EXPECT_TRUE(Eventually([&] { return servers.Metric("embedshard_lanes") == 0; }));
  EXPECT_EQ(servers.Metric(kHeld), 0);
  EXPECT_THAT(WeightsOf(table, {0}), Each(0));
  ASSERT_OK(ValueOf(RawLane::Open(servers.address(0))).Call(Update()));
  EXPECT_THAT(WeightsOf(table, {0}), Each(1));
}

TEST(LaneFrameTest, ACallRunsOnlyOnceEachOfItsPlacesHasComeAndAgrees) {
  const LocalFleet servers(1);
  const Table table = Zeros(servers.Connect({.lanes = false}));
  RawFrame first = Update();
  first.head.set_lanes(2);
  RawFrame second = first;
  second.head.set_place(1);
  second.head.clear_message_size();
  second.message = second.share = "";
  RawFrame larger = second;
  larger.head.set_payload_size(first.head.payload_size() + 1);

  RawLane lane = ValueOf(RawLane::Open(servers.address(0)));
  ASSERT_OK(lane.Send(first.bytes()));
  ASSERT_TRUE(Eventually([&] { return servers.Metric(kHeld) > 0; }));
  for (const RawFrame& bad : {first, larger}) {
    EXPECT_FAILS(ValueOf(RawLane::Open(servers.address(0))).Call(bad), kUnavailable, "the lane");
  }
  EXPECT_THAT(WeightsOf(table, {0}), Each(0));
  ASSERT_OK(ValueOf(RawLane::Open(servers.address(0))).Call(second));
  ASSERT_OK(lane.Receive());
  EXPECT_THAT(WeightsOf(table, {0}), Each(1));
}

}  // namespace
}  // namespace embedshard
