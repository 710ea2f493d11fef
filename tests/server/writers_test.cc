// Writers driven by messages in a chosen order, on a back end that behaves as a GPU does.

#include <chrono>
#include <future>
#include <latch>
#include <memory>
#include <thread>

#include "tests/server/deferred_shard.h"

namespace embedshard::server {
namespace {

using harness::ValueOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using Text = const std::string&;
using Call = Pending<v1::PartResponse>;

bool Answered(const Call& call) {
  return call.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

// The reply to a call that must have been answered by now.
absl::StatusOr<v1::PartResponse> Now(const Call& call) {
  return Answered(call) ? call.get() : absl::UnknownError("the part is still waiting");
}
v1::PartResponse::Outcome OutcomeOf(const Call& call) { return ValueOf(Now(call)).outcome(); }
absl::Status ErrorOf(const Call& call) {
  const v1::PartResponse reply = ValueOf(Now(call));
  return {static_cast<absl::StatusCode>(reply.error_code()), reply.error_message()};
}

// One shard. Table "t" is 4 rows of one 0, with SGD at a rate of 1.
class WritersTest : public testing::Test, public DeferredShard {
 public:
  WritersTest() : DeferredShard({0, 1}) { Create("name: 't' rows: 4 dim: 1"); }

  void Create(Text fields) {
    const auto created = Ask<v1::CreateTableRequest, v1::TableInfo>(
        "CreateTable",
        absl::StrCat("definition { init { constant: 0 } optimizer { kind: SGD lr: 1 } ", fields,
                     " }"));
    EXPECT_OK(created);
  }

  absl::StatusOr<v1::OpenWriterResponse> OpenRank(Text fields) {
    auto request = Parse<v1::OpenWriterRequest>(
        "writer: 1 nonce: 1 world_size: 1 timeout_ms: 200000 tables { name: 't' }");
    request.MergeFrom(Parse<v1::OpenWriterRequest>(fields));
    return Begin<v1::OpenWriterResponse>("OpenWriter", request).get();
  }

  void Open(int ranks, Text fields = "") {
    for (int rank = 0; rank < ranks; ++rank) {
      ASSERT_OK(OpenRank(absl::StrCat("rank: ", rank, " world_size: ", ranks, " ", fields)));
    }
  }

  void Close(Text fields) {
    const auto closed =
        Ask<v1::CloseWriterRequest, v1::CloseWriterResponse>("CloseWriter", "writer: 1 " + fields);
    EXPECT_OK(closed);
  }

  Call Send(int rank, int64_t number, Text fields, uint64_t writer = 1) {
    auto request = Parse<v1::PartRequest>(
        absl::StrCat("writer: ", writer, " rank: ", rank, " number: ", number, " ", fields));
    while (!shard.idle()) std::this_thread::yield();
    return Begin<v1::PartResponse>("SendPart", request);
  }

  // A gradient for one row of "t", to be summed with the other ranks'.
  static std::string Gradient(int32_t id, float value) {
    return absl::StrCat("reduction: SUM update { tables { table { name: 't' } } features { ids ",
                        Int32s({id}), " } gradients ", Float32s({value}), " }");
  }

  Floats Weights(Text table = "t") {
    const auto rows = Ask<v1::ReadRowsRequest, v1::ReadRowsResponse>(
        "ReadRows", absl::StrCat("table { name: '", table, "' } ids ", Int32s({0, 1, 2, 3})));
    return FloatsOf(ValueOf(rows).fields(0).values());
  }
};

TEST_F(WritersTest, AWriteThatOnePartitionRefusesChangesNoOther) {
  ASSERT_OK((Ask<v1::CreateTableRequest, v1::TableInfo>(
      "CreateTable",
      "definition { name: 'k' dim: 1 keys { capacity: 2 } } layout { owners: [0, 0] }")));
  std::array<std::vector<int64_t>, 2> ids;
  for (int64_t id = 0; ids[1].size() < 100; ++id)
    ids[kernels::Placement{2, true}.PartitionOf(id)].push_back(id);
  ids[0].resize(1);
  const auto write = [&](int partition) {
    return absl::StrCat("{ table { name: 'k' partitions: 2 partition: ", partition, " } ids ",
                        Int64s(ids[partition]), " fields { field: WEIGHTS values ",
                        Float32s(Floats(ids[partition].size(), 1)), " } }");
  };
  const auto part = Parse<v1::PartRequest>(absl::StrCat(
      "writer: 9 alone: true number: 1 kind: WRITE write ", write(0), " more_writes ", write(1)));
  EXPECT_TRUE(absl::IsResourceExhausted(ErrorOf(Begin<v1::PartResponse>("SendPart", part))));
  for (const auto& partition : shard.Tables()) {
    if (partition->name() != "k") continue;
    EXPECT_EQ(partition->counters().rows, 0);
  }
}

TEST_F(WritersTest, PartsAreSummedInRankOrderWhateverTheirArrival) {
  Open(3);
  // In float32 these add up to 0 or to 1, depending on the order.
  const Floats gradients = {1, 1e8F, -1e8F};
  std::vector<int> order = {0, 1, 2};
  int number = 0;
  do {
    ++number;
    std::vector<Call> calls;
    for (const int rank : order) {
      for (const Call& earlier : calls) EXPECT_FALSE(Answered(earlier));
      calls.push_back(Send(rank, number, Gradient(0, gradients[rank])));
    }
    for (const Call& call : calls) EXPECT_EQ(OutcomeOf(call), v1::PartResponse::APPLIED);
    EXPECT_THAT(Weights(), Each(0));
  } while (std::ranges::next_permutation(order).found);
  EXPECT_EQ(ValueOf(shard.Find("t", 0))->counters().step, 6);

  for (const int rank : order) Send(rank, 7, Gradient(0, gradients[2 - rank]));
  EXPECT_THAT(Weights(), ElementsAre(-1, 0, 0, 0));
}

TEST_F(WritersTest, APartSentTwiceIsAppliedOnceAndGetsTheSameReply) {
  Open(2);
  for (const auto& [number, kind] :
       {std::pair{1, "kind: STAGE " + Gradient(1, 2)}, {2, "kind: COMMIT"}, {3, Gradient(2, 5)}}) {
    const Call first = Send(0, number, kind);
    const Call while_waiting = Send(0, number, kind);
    EXPECT_FALSE(Answered(while_waiting));
    Send(1, number, kind);
    EXPECT_OK(ErrorOf(first));
    const std::string reply = ValueOf(Now(first)).DebugString();
    EXPECT_EQ(ValueOf(Now(while_waiting)).DebugString(), reply);
    EXPECT_EQ(ValueOf(Now(Send(0, number, kind))).DebugString(), reply);
  }
  const Call next = Send(1, 4, Gradient(3, 1));
  EXPECT_EQ(OutcomeOf(Send(0, 3, Gradient(2, 5))), v1::PartResponse::APPLIED);
  EXPECT_FALSE(Answered(next));
  EXPECT_THAT(Weights(), ElementsAre(0, -4, -10, 0));
}

TEST_F(WritersTest, RowsThatARestoreMayHaveReplacedAreNotReturned) {
  backend->before_wait = [&] {
    shard.ChangeStanding([](Standing& standing) {
      ++standing.epoch;
      standing.restored = true;
    });
    return absl::OkStatus();
  };
  const std::string ids = "ids " + Int32s({0});
  const auto lookup = Ask<v1::LookupRequest, v1::LookupResponse>(
      "Lookup", "tables { name: 't' } features { " + ids + " }");
  EXPECT_FAILS(lookup, kFailedPrecondition, "restored");
  const auto read =
      Ask<v1::ReadRowsRequest, v1::ReadRowsResponse>("ReadRows", "table { name: 't' } " + ids);
  EXPECT_FAILS(read, kFailedPrecondition, "restored");
  backend->before_wait = nullptr;
}

TEST_F(WritersTest, ACallThatWasLetInBeforeARestoreOpensNoWriterAfterIt) {
  WriterRegistry writers(shard);
  const uint64_t before = shard.epoch();
  shard.ChangeStanding([](Standing& standing) {
    ++standing.epoch;
    standing.restored = true;
  });
  absl::Status answer;
  writers.Receive({.writer = 1, .number = 1, .alone = true, .epoch = before},
                  {.kind = Part::Kind::kSkip}, [&](const auto& got) { answer = got.status(); });
  EXPECT_FAILS(answer, kFailedPrecondition, "restored");
  const WriterDefinition definition{.id = 2, .tables = {{"t", ValueOf(shard.Find("t", 0))}}};
  EXPECT_FAILS(writers.Open(definition, 0, 1, before), kFailedPrecondition, "restored");
}

TEST_F(WritersTest, OnlySoManyRepeatsWait) {
  Open(2);
  std::vector<Call> calls(20);
  for (Call& call : calls) call = Send(0, 1, Gradient(0, 1));
  EXPECT_FAILS(Now(calls.front()), kUnavailable, "later repeats");
  Send(1, 1, "reduction: SUM");
  EXPECT_EQ(OutcomeOf(calls.back()), v1::PartResponse::APPLIED);
  EXPECT_THAT(Weights(), ElementsAre(-1, 0, 0, 0));
}

TEST_F(WritersTest, PartsOutOfTurnOrFromStrangersAreRefused) {
  EXPECT_FAILS(Now(Send(0, 1, Gradient(0, 1))), kFailedPrecondition, "has not been opened");
  ASSERT_OK(OpenRank("world_size: 2"));
  for (const int rank : {-1, 1, 2}) {
    EXPECT_FAILS(Now(Send(rank, 1, Gradient(0, 1))), kFailedPrecondition, "is not open");
  }
  for (const int number : {-1, 0, 2}) {
    EXPECT_FAILS(Now(Send(0, number, Gradient(0, 1))), kFailedPrecondition, "want 1");
  }
  Open(2);
  Send(0, 1, Gradient(0, 1));
  EXPECT_FAILS(Now(Send(0, 2, Gradient(0, 1))), kFailedPrecondition, "part 1 is unanswered");
  Send(1, 1, "reduction: SUM");
  for (const int rank : {0, 1}) Send(rank, 2, "kind: SKIP");
  EXPECT_FAILS(Now(Send(0, 1, Gradient(0, 1))), kFailedPrecondition, "want 3");
  EXPECT_THAT(Weights(), ElementsAre(-1, 0, 0, 0));
}

TEST_F(WritersTest, AFailureIsToldAtOnceAndAlsoToRanksThatComeLater) {
  Open(3);
  const Call waiting = Send(0, 1, Gradient(0, 1));
  const std::string why = "rank 1 failed the step: table 't': feature 0: ids[0] is 4";
  EXPECT_FAILS(ErrorOf(Send(1, 1, Gradient(4, 1))), kAborted, why);
  EXPECT_FAILS(ErrorOf(waiting), kAborted, why);

  const Call ahead = Send(0, 2, "kind: FAIL failure: 'again'");
  EXPECT_FALSE(Answered(ahead));
  EXPECT_FAILS(ErrorOf(Send(2, 1, Gradient(0, 1))), kAborted, why);
  EXPECT_FAILS(ErrorOf(ahead), kAborted, "rank 0 failed the step: again");
  for (const int rank : {1, 2})
    EXPECT_FAILS(ErrorOf(Send(rank, 2, Gradient(0, 1))), kAborted, "again");
  EXPECT_THAT(Weights(), Each(0));

  for (const int rank : {0, 1, 2}) Send(rank, 3, Gradient(0, 1));
  EXPECT_THAT(Weights(), ElementsAre(-3, 0, 0, 0));
}

TEST_F(WritersTest, ABadPartIsNamedAndTheWriterGoesOn) {
  Create("name: 'other' rows: 4 dim: 1");
  Open(1);
  int number = 0;
  for (const auto& [part, message] : std::vector<std::pair<std::string, std::string>>{
           {"kind: 9", "kind is 9"},
           {"reduction: -1", "reduction is -1"},
           {"kind: COMMIT", "no update is staged"},
           {"kind: COMMIT " + Gradient(0, 1), "got features with COMMIT"},
           {"kind: COMMIT update { tables { table { name: 't' } lr: -1 } }", "lr is -1"},
           {"update { tables { table { name: 't' } gradient_scale: inf } }", "scale is inf"},
           {"update { tables { table { name: 'other' } } }", "was not opened on it"},
           {"update { tables { table { name: 'none' } } }", "no such table"}}) {
    const Call call = Send(0, ++number, part);
    EXPECT_EQ(OutcomeOf(call), v1::PartResponse::REFUSED);
    EXPECT_THAT(std::string(ErrorOf(call).message()), HasSubstr(message));
  }
  Send(0, ++number, "kind: STAGE " + Gradient(0, 1));
  EXPECT_FAILS(ErrorOf(Send(0, ++number, Gradient(0, 1))), kInvalidArgument, "before deciding");
  Send(0, ++number, Gradient(1, 1));
  EXPECT_THAT(Weights(), ElementsAre(0, -1, 0, 0));
}

TEST_F(WritersTest, TheNormIsOfEachRowsSumAndLeavesOutPadding) {
  Create("name: 'p' rows: 4 dim: 2 padding_id: 2");
  Open(2, "tables { name: 'p' }");
  const std::string p = "tables { table { name: 'p' } gradient_scale: 4 } ";
  // Row 3 of p gets (1, 2) from a mean of two, and (2, 2) weighted. Row 0 gets (1, 2).
  Send(0, 1,
       absl::StrCat("kind: STAGE want_norms: true update { ", p, "features { pooling: MEAN ids ",
                    Int64s({3, 2, 0}), " offsets ", Int32s({0, 3}), " } gradients ",
                    Float32s({2, 4}), " }"));
  const auto norms =
      ValueOf(Now(Send(1, 1,
                       absl::StrCat(
                           "kind: STAGE want_norms: true update { tables { table { name: 't' } } ",
                           p, "features { ids ", Int32s({1, 1}), " } gradients ", Float32s({2, 4}),
                           " features { table: 1 pooling: SUM ids ", Int32s({3}), " offsets ",
                           Int32s({0, 1}), " id_weights ", Float32s({2}), " } gradients ",
                           Float32s({1, 1}), " }"))))
          .norms();
  ASSERT_EQ(norms.size(), 2);
  EXPECT_EQ(norms[0].table(), "p");
  EXPECT_EQ(norms[0].squared(), (9 + 16 + 1 + 4) * 4);  // Scaled by 4, and averaged over 2.
  EXPECT_EQ(norms[1].squared(), 9);
  EXPECT_THAT(Weights("p"), Each(0));

  const std::string commit =
      "kind: COMMIT update { tables { table { name: 'p' } gradient_scale: 0.25 lr: 2 } }";
  for (const int rank : {0, 1}) Send(rank, 2, commit);
  EXPECT_THAT(Weights("p"), ElementsAre(-1, -2, 0, 0, 0, 0, -3, -4));
  EXPECT_THAT(Weights("t"), ElementsAre(0, -3, 0, 0));
  EXPECT_EQ(backend->queued(), 0);
}

TEST_F(WritersTest, LeavingCompletesTheUpdateThatWaitedForTheRank) {
  Open(2);
  const Call call = Send(0, 1, Gradient(0, 1));
  Close("rank: 1 leave: true");
  EXPECT_EQ(OutcomeOf(call), v1::PartResponse::APPLIED);
  EXPECT_FAILS(Now(Send(1, 1, Gradient(0, 1))), kFailedPrecondition, "is not open");
  EXPECT_THAT(Weights(), ElementsAre(-1, 0, 0, 0));
}

TEST_F(WritersTest, AnAsynchronousRankLeadsByNoMoreThanTheBound) {
  Open(3, "asynchronous: true max_staleness: 1");
  Close("rank: 2");
  Send(0, 1, "kind: STAGE " + Gradient(0, 1));
  EXPECT_EQ(OutcomeOf(Send(0, 2, "kind: COMMIT")), v1::PartResponse::APPLIED);
  const Call second = Send(0, 3, Gradient(0, 1));
  EXPECT_FALSE(Answered(second));
  EXPECT_THAT(Weights(), ElementsAre(-2, 0, 0, 0));
  EXPECT_EQ(OutcomeOf(Send(1, 1, Gradient(1, 1))), v1::PartResponse::APPLIED);
  EXPECT_EQ(OutcomeOf(second), v1::PartResponse::APPLIED);
  const Call third = Send(0, 4, Gradient(0, 1));
  EXPECT_FALSE(Answered(third));
  Close("rank: 1");
  EXPECT_EQ(OutcomeOf(third), v1::PartResponse::APPLIED);
}

TEST_F(WritersTest, AStagedUpdateThatNobodyDecidesIsDropped) {
  Open(1, "timeout_ms: 1");
  const Call staged = Send(0, 1, "kind: STAGE " + Gradient(0, 1));
  EXPECT_EQ(OutcomeOf(staged), v1::PartResponse::STAGED);
  service->Expire(Clock::now() + std::chrono::seconds(1));
  EXPECT_FAILS(ErrorOf(Send(0, 2, "kind: COMMIT")), kDeadlineExceeded, "rank 0 to commit or skip");
  EXPECT_THAT(Weights(), Each(0));
}

TEST_F(WritersTest, ANewWriterCountsTheUpdateThatTheOldOneWasApplying) {
  Open(1);
  std::latch applying(1);
  std::latch resume(1);
  std::once_flag first;
  backend->before_wait = [&] {
    if (backend->queued() == 0) return absl::OkStatus();
    std::call_once(first, [&] { applying.count_down(); });
    resume.wait();
    return absl::OkStatus();
  };
  auto old = std::async(std::launch::async, [&] { return Send(0, 1, Gradient(0, 1)); });
  applying.wait();
  auto opened = std::async(std::launch::async, [&] { return OpenRank("writer: 2"); });
  while (OpenRank("").ok()) std::this_thread::yield();
  resume.count_down();
  EXPECT_EQ(ValueOf(opened.get()).histories(0).updates(), 1);
  EXPECT_EQ(OutcomeOf(old.get()), v1::PartResponse::APPLIED);

  // A straggler of the old launch cannot take the table back.
  ASSERT_OK(OpenRank("writer: 2"));
  EXPECT_FAILS(OpenRank(""), kFailedPrecondition, "a newer one");
  EXPECT_FAILS(Now(Send(0, 2, Gradient(0, 1))), kFailedPrecondition, "a newer one");
}

TEST_F(WritersTest, HistoriesTellDifferentUpdatesApartButNotTheirOrder) {
  const auto history = [&](const std::vector<std::pair<int, int>>& parts) {
    Start();
    Open(2, "asynchronous: true");
    for (const auto& [rank, number] : parts) Send(rank, number, Gradient(0, 1));
    return ValueOf(OpenRank("writer: 2")).histories(0).digest();
  };
  const uint64_t one_each = history({{0, 1}, {1, 1}});
  EXPECT_EQ(history({{1, 1}, {0, 1}}), one_each);
  EXPECT_NE(history({{0, 1}, {0, 2}}), one_each);
}

TEST_F(WritersTest, ATableTakesOnlySoManyJobs) {
  for (int job = 1; job <= 64; ++job) {
    ASSERT_OK(OpenRank(absl::StrCat("writer: ", job, " job: '", job, "'")));
  }
  EXPECT_FAILS(OpenRank("writer: 65 job: 'new'"), kResourceExhausted, "64 jobs");
  EXPECT_OK(OpenRank("writer: 66 job: '7'"));
  EXPECT_EQ(OutcomeOf(Send(0, 1, Gradient(0, 1), /*writer=*/8)), v1::PartResponse::APPLIED);
}

}  // namespace
}  // namespace embedshard::server
