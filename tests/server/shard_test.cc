// A shard driven by messages, without gRPC, on a back end that behaves as a GPU does.

#include <cmath>
#include <cstring>
#include <latch>
#include <thread>

#include "absl/strings/str_cat.h"
#include "server/metrics/shard_metrics.h"
#include "server/request/decode.h"
#include "tests/server/deferred_shard.h"
#include "wire/tensor_codec.h"

namespace embedshard::server {
namespace {

using harness::ValueOf;
using testing::Each;
using testing::ElementsAre;

// The second of two shards. Table "t" is 10 rows of two 1s, of which it holds a, b and c.
class ShardTest : public testing::Test, public DeferredShard {
 public:
  ShardTest() : DeferredShard({1, 2}) {
    EXPECT_OK(
        Create("definition { name: 't' rows: 10 dim: 2 sharding: ROWS init { constant: 1 } "
               "optimizer { kind: ADAGRAD lr: 0.5 } }"));
  }

  using Text = const std::string&;
  absl::Status Create(Text text) {
    return Ask<v1::CreateTableRequest, v1::TableInfo>("CreateTable", text).status();
  }
  absl::Status Drop(Text text) {
    return Ask<v1::DropTableRequest, v1::DropTableResponse>("DropTable", text).status();
  }
  absl::Status Write(Text text) {
    return Ask<v1::WriteRowsRequest, v1::WriteRowsResponse>("WriteRows", text).status();
  }
  auto Lookup(Text text) { return Ask<v1::LookupRequest, v1::LookupResponse>("Lookup", text); }
  auto Update(Text text) { return Ask<v1::UpdateRequest, v1::UpdateResponse>("Update", text); }
  auto Read(Text text) { return Ask<v1::ReadRowsRequest, v1::ReadRowsResponse>("ReadRows", text); }
  auto Info() { return Ask<v1::GetShardInfoRequest, v1::ShardInfo>("GetShardInfo", ""); }

  // A good update of row `a`, followed by `more`.
  std::string UpdateText(Text more = "") const {
    return absl::StrCat("tables { table { name: 't' } } features { ids ", Int32s({a}),
                        " } gradients ", Float32s({3, 4}), more);
  }

  void ExpectUnchanged() {
    const auto rows = ValueOf(Read(absl::StrCat("table { name: 't' } ids ", Int32s({a, b, c}))));
    EXPECT_THAT(FloatsOf(rows.fields(0).values()), Each(1));
    EXPECT_THAT(FloatsOf(rows.fields(1).values()), Each(0));
    EXPECT_THAT(ValueOf(Update(UpdateText())).steps(), ElementsAre(1));
  }

  static int32_t IdOf(int32_t part, int64_t row) {
    return static_cast<int32_t>(kernels::Placement{2}.IdOf(part, row));
  }

  const int32_t a = IdOf(1, 0);
  const int32_t b = IdOf(1, 2);
  const int32_t c = IdOf(1, 4);
  const int32_t foreign = IdOf(0, 1);
};

TEST_F(ShardTest, EveryKindOfJobWorksOnAnAsynchronousDevice) {
  ASSERT_OK(Write(absl::StrCat("table { name: 't' } ids ", Int64s({c, b}), " fields { values ",
                               Float32s({5, 6, 3, 4}), " }")));
  const std::string features = absl::StrCat(
      " features { pooling: SUM ids ", Int32s({a, b}), " offsets ", Int64s({0, 0, 2}),
      " id_weights ", Float32s({2, 1}), " } features {}", " features { pooling: MEAN ids ",
      Int64s({c}), " offsets ", Int32s({0, 1}), " mean_counts ", Int32s({4}), " }");
  const auto outputs = ValueOf(Lookup(absl::StrCat("tables { name: 't' }", features))).outputs();
  EXPECT_THAT(FloatsOf(outputs[0]), ElementsAre(0, 0, 5, 6));
  EXPECT_THAT(FloatsOf(outputs[1]), ElementsAre());
  EXPECT_THAT(FloatsOf(outputs[2]), ElementsAre(1.25, 1.5));

  ASSERT_OK(
      Update(absl::StrCat("tables { table { name: 't' } lr: 1 }", features, " gradients ",
                          Float32s({9, 9, 1, 2}), " gradients {} gradients ", Float32s({12, 16}))));
  const auto rows = ValueOf(Read(absl::StrCat("table { name: 't' } ids ", Int32s({a, b, c}))));
  EXPECT_THAT(FloatsOf(rows.fields(0).values()), ElementsAre(0, 0, 2, 3, 4, 5));
  EXPECT_THAT(FloatsOf(rows.fields(1).values()), ElementsAre(4, 16, 1, 4, 9, 16));
  EXPECT_EQ(ValueOf(shard.Find("t", 0))->counters().rows_updated, 3);
}

TEST_F(ShardTest, ATableThatNoFeatureNamesStillTakesItsStep) {
  ASSERT_OK(Create("definition { name: 'idle' rows: 4 dim: 1 }"));
  const auto reply = ValueOf(Update(absl::StrCat(
      "tables { table { name: 'idle' } } tables { table { name: 't' } } features { table: 1 ids ",
      Int32s({a}), " } gradients ", Float32s({3, 4}))));
  EXPECT_THAT(reply.steps(), ElementsAre(1, 1));
  EXPECT_EQ(ValueOf(shard.Find("idle", 0))->counters().rows_updated, 0);
  EXPECT_EQ(ValueOf(shard.Find("t", 0))->counters().rows_updated, 1);
}

TEST_F(ShardTest, ABadFeatureIsNamedAndStopsTheWholeRequest) {
  const std::string ids = absl::StrCat("ids ", Int32s({a, b}));
  const std::string bag = absl::StrCat(ids, " offsets ", Int32s({0, 2}));
  const std::vector<std::pair<std::string, std::string>> cases = {
      {absl::StrCat("ids ", Int32s({10})), "ids[0] is 10"},
      {absl::StrCat("ids ", Int64s({-1})), "ids[0] is -1"},
      {absl::StrCat("ids ", Int32s({foreign})),
       absl::StrCat("ids[0] is ", foreign, ", which shard 0 holds")},
      {"ids { dtype: INT64 data: 'abcd' }", "ids has 4 bytes"},
      {"ids { data: 'abcd' }", "ids has type DATA_TYPE_UNSPECIFIED"},
      {"pooling: 3", "pooling is 3"},
      {bag, "got offsets with pooling NONE"},
      {absl::StrCat("pooling: SUM ", ids), "got no offsets"},
      {absl::StrCat("pooling: SUM ", ids, " offsets ", Int32s({0, 9})), "offsets[1] is 9"},
      {absl::StrCat("pooling: SUM ", bag, " id_weights ", Float32s({1})),
       "id_weights has 4 bytes, want 8"},
      {absl::StrCat("pooling: SUM ", bag, " id_weights ", Float32s({1, NAN})),
       "id_weights[1, 0] is nan"},
      {absl::StrCat("pooling: MEAN ", bag, " id_weights ", Float32s({1, 1})), "id_weights must"},
      {absl::StrCat("pooling: MEAN ", bag, " mean_counts ", Int32s({1})), "mean_counts[0] is 1"},
      {absl::StrCat("pooling: MEAN ", bag, " mean_counts ", Int32s({2, 2})), "got 2 mean_counts"},
      {absl::StrCat("pooling: MEAN ", bag, " mean_counts ", Int64s({2})), "mean_counts must"}};
  for (const auto& [feature, message] : cases) {
    const std::string second = absl::StrCat(" features { ", feature, " }");
    const std::string want = absl::StrCat("table 't': feature 1: ", message);
    EXPECT_FAILS(Lookup(absl::StrCat("tables { name: 't' } features {}", second)), kInvalidArgument,
                 want);
    EXPECT_FAILS(Update(UpdateText(absl::StrCat(second, " gradients ", Float32s({1, 1})))),
                 kInvalidArgument, want);
  }
  ExpectUnchanged();
}

TEST_F(ShardTest, BadUpdatesChangeNothing) {
  const std::string feature = absl::StrCat(" features { ids ", Int32s({b}), " }");
  EXPECT_FAILS(Update(UpdateText(feature)), kInvalidArgument, "got 1 gradients");
  EXPECT_FAILS(Update(UpdateText(absl::StrCat(feature, " gradients ", Float32s({1})))),
               kInvalidArgument, "gradient has 4 bytes, want 8");
  EXPECT_FAILS(Update(UpdateText(absl::StrCat(feature, " gradients ", Int32s({1, 1})))),
               kInvalidArgument, "gradient has type INT32");
  EXPECT_FAILS(Update(UpdateText(" features { table: 1 } gradients {}")), kInvalidArgument,
               "table is 1");
  EXPECT_FAILS(Update(UpdateText(" features { output_dtype: FLOAT16 } gradients {}")),
               kInvalidArgument, "output_dtype");
  EXPECT_FAILS(Update(UpdateText(" tables { table { name: 't' } }")), kInvalidArgument, "twice");
  EXPECT_FAILS(Update(UpdateText(" tables { table { name: 'u' } }")), kNotFound, "table 'u'");
  EXPECT_FAILS(Update("tables { table { name: 't' } lr: nan }"), kInvalidArgument, "lr is nan");
  ExpectUnchanged();
}

TEST_F(ShardTest, ANonFiniteGradientIsFoundInAnyBlockAndCounted) {
  Floats gradient(80'000, 1);
  gradient.back() = INFINITY;
  EXPECT_FAILS(Update(UpdateText(absl::StrCat(" features { ids ", Int32s(std::vector(40'000, b)),
                                              " } gradients ", Float32s(gradient)))),
               kInvalidArgument, "table 't': feature 1: gradient[39999, 1] is inf");
  EXPECT_EQ(ValueOf(shard.Find("t", 0))->counters().non_finite_updates, 1);
  ExpectUnchanged();
}

TEST_F(ShardTest, BadReadsAndWritesAreRefused) {
  const auto write = [&](const std::vector<int32_t>& ids, const char* field, const Floats& values) {
    return Write(absl::StrCat("table { name: 't' } ids ", Int32s(ids), " fields { field: ", field,
                              " values ", Float32s(values), " }"));
  };
  EXPECT_FAILS(write({a, a}, "WEIGHTS", {2, 2, 2, 2}), kInvalidArgument, "want distinct ids");
  EXPECT_FAILS(write({a, foreign}, "WEIGHTS", {2, 2, 2, 2}), kInvalidArgument, "shard 0 holds");
  EXPECT_FAILS(write({a}, "WEIGHTS", {2}), kInvalidArgument, "weights has 4 bytes, want 8");
  EXPECT_FAILS(write({a}, "WEIGHTS", {2, NAN}), kInvalidArgument, "weights[0, 1] is nan");
  EXPECT_FAILS(write({a}, "ACCUMULATOR", {2, -2}), kInvalidArgument, "accumulator[0, 1] is -2");
  EXPECT_FAILS(write({a}, "EXP_AVG", {2, 2}), kInvalidArgument, "adagrad keeps no exp_avg");
  EXPECT_FAILS(Write("table { name: 't' }"), kInvalidArgument, "no fields");
  EXPECT_FAILS(Read("table { name: 't' } fields: [WEIGHTS, WEIGHTS]"), kInvalidArgument, "twice");
  EXPECT_FAILS(Read("table { name: 't' } fields: 9"), kInvalidArgument, "field is 9");
  ExpectUnchanged();
}

TEST_F(ShardTest, AHugeReplyIsRefusedBeforeItIsAllocated) {
  ASSERT_OK(Create("definition { name: 'wide' rows: 1 dim: 1024 }"));
  auto request = Parse<v1::LookupRequest>(
      "tables { name: 'wide' } features { pooling: SUM offsets { dtype: INT32 } }");
  request.mutable_features(0)->mutable_offsets()->mutable_data()->resize(((size_t{1} << 24) + 1) *
                                                                         4);
  EXPECT_FAILS(Begin<v1::LookupResponse>("Lookup", request).get(), kResourceExhausted,
               "table 'wide': feature 0: the reply would be 687194767");
  EXPECT_LT(backend->device_bytes(), 1 << 30);
}

TEST_F(ShardTest, RepeatedStepsAllocateNothingMore) {
  const auto step = [&] {
    ASSERT_OK(Lookup(absl::StrCat("tables { name: 't' } features { ids ", Int32s({a}), " }")));
    ASSERT_OK(Update(UpdateText()));
  };
  step();
  const std::pair held(backend->pinned_bytes(), backend->device_bytes());
  for (int i = 0; i < 10; ++i) step();
  EXPECT_EQ(std::pair(backend->pinned_bytes(), backend->device_bytes()), held);
}

TEST_F(ShardTest, AnOpThatADropOvertakesIsRefusedAndKeepsNoMemory) {
  auto request = Parse<v1::UpdateRequest>(UpdateText());
  const wire::Payload payload = ValueOf(wire::Pack(request, shard.pools()));
  Tickets tickets(0);
  Timing timing;
  UpdateOp op = ValueOf(Decode(request, payload, tickets, shard, timing));
  const size_t before = backend->device_bytes();
  ASSERT_OK(Drop("table { name: 't' }"));
  EXPECT_LT(backend->device_bytes(), before);
  ASSERT_OK(Create("definition { name: 't' rows: 10 dim: 2 }"));
  EXPECT_FAILS(shard.Update(op, timing), kNotFound, "table 't': it was dropped");
}

TEST_F(ShardTest, AnUpdateThatIsLeftRunningIsSeenByLaterOpsAndIsCounted) {
  const auto leave_running = [&] {
    auto request = Parse<v1::UpdateRequest>(UpdateText());
    const wire::Payload payload = ValueOf(wire::Pack(request, shard.pools()));
    Tickets tickets(0);
    Timing timing;
    UpdateOp op = ValueOf(Decode(request, payload, tickets, shard, timing));
    op.stream = 1;
    ASSERT_OK(shard.Update(op, timing));
  };
  const std::atomic<int64_t>& counted = ValueOf(shard.Find("t", 0))->counters().rows_updated;
  leave_running();
  leave_running();
  EXPECT_EQ(counted, 0);
  shard.CollectCounts();
  EXPECT_EQ(counted, 2);

  leave_running();
  const auto rows = ValueOf(Read(absl::StrCat("table { name: 't' } ids ", Int32s({a}))));
  EXPECT_THAT(FloatsOf(rows.fields(1).values()), ElementsAre(27, 48));
  ASSERT_OK(Update(UpdateText()));
  EXPECT_EQ(counted, 4);
}

TEST_F(ShardTest, ATableCanStartAtAStep) {
  EXPECT_FAILS(Create("definition { name: 'u' rows: 2 dim: 1 } step: -1"), kInvalidArgument,
               "table 'u': step is -1");
  for (const char* step : {"7", "9"}) {
    ASSERT_OK(Create(absl::StrCat("definition { name: 'u' rows: 2 dim: 1 } step: ", step)));
  }
  EXPECT_THAT(ValueOf(Update("tables { table { name: 'u' } }")).steps(), ElementsAre(8));
}

TEST_F(ShardTest, TakingBackACreationSparesATrainedTable) {
  ASSERT_OK(Update(UpdateText()));
  EXPECT_FAILS(Drop("table { name: 't' } only_if_unchanged: true"), kFailedPrecondition, "updated");
  EXPECT_OK(shard.Find("t", 0));
}

TEST_F(ShardTest, APartitionWithTooManyRowsIsRefused) {
  EXPECT_FAILS(Create("definition { name: 'u' rows: 8589934592 dim: 1 }"), kInvalidArgument,
               "a shard would hold 4294967296 rows");
}

TEST_F(ShardTest, RunningOutOfScratchRefusesOnlyThatUpdate) {
  backend->next_apply = absl::ResourceExhaustedError("no scratch");
  EXPECT_FAILS(Update(UpdateText()), kResourceExhausted, "no scratch");
  EXPECT_EQ(failures, 0);
  ExpectUnchanged();
}

TEST_F(ShardTest, NothingIsServedAfterTheDeviceFails) {
  backend->before_wait = [] { return absl::InternalError("stray address"); };
  EXPECT_FAILS(Update(UpdateText()), kInternal, "stray address");
  backend->before_wait = nullptr;
  EXPECT_FAILS(Read("table { name: 't' }"), kInternal, "stray address");
  EXPECT_FAILS(Lookup("tables { name: 't' }"), kInternal, "stray address");
  EXPECT_FAILS(Create("definition { name: 'u' rows: 1 dim: 1 }"), kInternal, "stray address");
  EXPECT_FAILS(Info(), kInternal, "stray address");
  EXPECT_EQ(failures, 1);
}

TEST_F(ShardTest, ScrapesAndDescriptionsDoNotWaitForTheDevice) {
  std::latch busy(1);
  std::latch release(1);
  std::once_flag first;
  backend->before_wait = [&] {
    std::call_once(first, [&] { busy.count_down(); });
    release.wait();
    return absl::OkStatus();
  };
  const std::jthread trainer([&] { EXPECT_OK(Update(UpdateText())); });
  busy.wait();

  EXPECT_THAT(service->metrics().Collect(),
              testing::Contains(testing::Field(&prometheus::MetricFamily::name,
                                               "embedshard_table_memory_bytes")));
  EXPECT_GE(ValueOf(Info()).table_bytes(), 80);
  const auto table =
      Ask<v1::DescribeTableRequest, v1::TableInfo>("DescribeTable", "table { name: 't' }");
  EXPECT_EQ(ValueOf(table).step(), 0);
  release.count_down();
}

}  // namespace
}  // namespace embedshard::server
