// Packed requests, and the sort that comes before an update's gradients.

#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/server/deferred_shard.h"

namespace embedshard::server {
namespace {

using absl::StrCat;
using harness::ValueOf;
using testing::Each;
using testing::ElementsAre;
using Text = const std::string&;

// Rows of "a" are [1, 1], and those of "b" [2]. A gradient of g takes g from a row.
class PackedTest : public testing::Test, public DeferredShard {
 public:
  PackedTest() : DeferredShard({0, 1}) {
    Create("name: 'a' dim: 2 init { constant: 1 }");
    Create("name: 'b' dim: 1 init { constant: 2 }");
  }

  void Create(Text fields) {
    EXPECT_OK((Ask<v1::CreateTableRequest, v1::TableInfo>(
        "CreateTable",
        StrCat("definition { rows: 4 optimizer { kind: SGD lr: 1 } ", fields, "}"))));
  }
  void Drop(Text name) {
    EXPECT_OK((Ask<v1::DropTableRequest, v1::DropTableResponse>(
        "DropTable", StrCat("table { name: '", name, "' }"))));
  }
  auto Lookup(Text packed) {
    return Ask<v1::LookupRequest, v1::LookupResponse>(
        "Lookup", StrCat("want_ticket: true packed { packing: 9 ", packed, " }"));
  }
  auto Update(uint64_t ticket, const Floats& gradient, Text more = "") {
    return Ask<v1::UpdateRequest, v1::UpdateResponse>(
        "Update",
        StrCat("packed { ticket: ", ticket, " ", more, " } gradients ", Float32s(gradient)));
  }
  Floats RowsOf(Text name) {
    const auto rows = Ask<v1::ReadRowsRequest, v1::ReadRowsResponse>(
        "ReadRows", StrCat("table { name: '", name, "' } ids ", Int32s({0, 1, 2, 3})));
    return FloatsOf(ValueOf(rows).fields(0).values());
  }

  static std::string Definition(Text features) {
    return StrCat("definition { tables { name: 'a' } tables { name: 'b' } ", features, " } ");
  }
  static std::string Batch(const std::vector<int32_t>& ids = {3, 77, 0, 1},
                           const std::vector<int32_t>& offsets = {0, 0, 1, 0, 1, 1, 0, 2, 2}) {
    return StrCat("id_counts: [1, 1, 2] bags: 2 ids ", Int32s(ids), " offsets ", Int32s(offsets));
  }

  // "a" reads key 2, "b" reads key 0, and nothing reads key 1.
  const std::string definition =
      Definition("features { key: 2 pooling: SUM } features { table: 1 pooling: MEAN }");
};

TEST_F(PackedTest, FeaturesLieSideBySideAndTheirUpdateHasOneGradient) {
  const auto reply = ValueOf(Lookup(definition + Batch()));
  ASSERT_EQ(reply.outputs_size(), 1);
  EXPECT_THAT(FloatsOf(reply.outputs(0)), ElementsAre(2, 2, 0, 0, 0, 2));
  const auto steps = ValueOf(Update(reply.ticket(), {1, 2, 9, NAN, 9, 9, 4},
                                    "row_stride: 4 lr: [1, 0.5] gradient_scale: [2, 1]"));
  EXPECT_THAT(steps.steps(), ElementsAre(1, 1));
  EXPECT_THAT(RowsOf("a"), ElementsAre(-1, -3, -1, -3, 1, 1, 1, 1));
  EXPECT_THAT(RowsOf("b"), ElementsAre(2, 2, 2, 0));
  EXPECT_FAILS(Update(reply.ticket(), Floats(6)), kOutOfRange, "ticket");
}

TEST_F(PackedTest, ADefinitionIsSentOnceAndAskedForAgainIfItIsForgotten) {
  EXPECT_FAILS(Lookup(Batch()), kOutOfRange, "send its definition");
  ASSERT_OK(Lookup(definition + Batch()));
  EXPECT_OK(Lookup(Batch()));
  Start();
  EXPECT_FAILS(Lookup(Batch()), kOutOfRange, "send its definition");
}

TEST_F(PackedTest, APackingNeverReachesATableThatWasDropped) {
  const uint64_t ticket = ValueOf(Lookup(definition + Batch())).ticket();
  Drop("b");
  EXPECT_FAILS(Update(ticket, Floats(6, 1)), kOutOfRange, "dropped");
  EXPECT_FAILS(Lookup(Batch()), kNotFound, "'b'");
  Create("name: 'b' dim: 1 init { constant: 5 }");
  EXPECT_THAT(FloatsOf(ValueOf(Lookup(Batch())).outputs(0)), ElementsAre(2, 2, 0, 0, 0, 5));
}

TEST_F(PackedTest, ABadLookupIsRefusedWithItsCause) {
  const std::string tensors =
      StrCat(" ids ", Int32s({0, 1}), " offsets ", Int32s({0, 1, 0, 0, 0, 1}));
  const std::vector<std::pair<std::string, std::string>> cases = {
      {definition + Batch({4, 0, 0, 1}), "table 'b'"},
      {definition + Batch({0, 0, 0, -1}), "ids[1] is -1"},
      {definition + Batch({0, 0, 0}), "add up to the 3"},
      {definition + Batch({0, 0, 0, 0}, {0, 0, 1, 0, 1, 1, 0, 3, 2}), "offsets"},
      {definition + Batch({0, 0, 0, 0}, {0, 0, 1}), "got 3 offsets"},
      {definition + "id_counts: [3, -2, 1] bags: 1" + tensors, "none negative"},
      {definition + "id_counts: [1, 1] bags: 2" + tensors, "at least 3"},
      {definition + "id_counts: [1, 0, 1] bags: -1" + tensors, "-1 bags"},
      {StrCat(definition, Batch(), " id_weights ", Float32s({1, 1, 1, 1})), "need SUM"},
      {Definition("features { pooling: SUM } features { table: 1 pooling: SUM }"), "the key 0"},
      {Definition("features { pooling: SUM } features { key: 1 pooling: SUM }"), "no feature"},
      {Definition("features { pooling: SUM } features { table: 2 key: 1 }"), "table is 2"},
      {Definition("features { pooling: SUM } features { table: 1 key: 1 }"), "all be pooled"},
      {Definition("features { } features { table: 1 key: 1 }"), "of one dim"},
      {"definition {}", "0 tables"}};
  for (const auto& [text, cause] : cases) EXPECT_FAILS(Lookup(text), kInvalidArgument, cause);
}

TEST_F(PackedTest, ABadUpdateIsRefusedAndChangesNoRow) {
  const auto update = [&](const Floats& gradient, Text more = "") {
    return Update(ValueOf(Lookup(definition + Batch())).ticket(), gradient, more);
  };
  EXPECT_FAILS(update(Floats(5, 1)), kInvalidArgument, "gradient");
  EXPECT_FAILS(update({1, 1, 1, 1, 1, NAN}), kInvalidArgument, "table 'b'");
  EXPECT_FAILS(update(Floats(5, 1), "row_stride: 2"), kInvalidArgument, "row_stride is 2");
  EXPECT_FAILS(update(Floats(6, 1), "lr: [1]"), kInvalidArgument, "each of 2 tables");
  EXPECT_FAILS(update(Floats(6, 1), "lr: [1, -1]"), kInvalidArgument, "table 'b'");
  EXPECT_THAT(RowsOf("a"), Each(1));
  EXPECT_THAT(RowsOf("b"), Each(2));
}

// Lookups of table "b" from numbered clients, and updates made of any of them.
class EarlySortTest : public PackedTest {
 public:
  // So many that the shard sorts them ahead.
  static constexpr int kIds = 9000;

  uint64_t Fetch(int source, int32_t id) {
    const auto reply = Ask<v1::LookupRequest, v1::LookupResponse>(
        "Lookup", StrCat("want_ticket: true source: ", source, " sequence: ", ++sequences_[source],
                         " tables { name: 'b' } features { pooling: MEAN ids ",
                         Int32s(std::vector(kIds, id)), " offsets ", Int32s({0, kIds}), " }"));
    return ValueOf(reply).ticket();
  }

  // The nth ticket's gradient is n. True if the update has found its ids sorted.
  bool Step(const std::vector<uint64_t>& tickets) {
    shard.AwaitFollowUps();
    std::string text = "tables { table { name: 'b' } }";
    float gradient = 0;
    for (const uint64_t ticket : tickets) {
      absl::StrAppend(&text, " features { ticket: ", ticket, " } gradients ",
                      Float32s({++gradient}));
    }
    const int64_t before = shard.sorted_early();
    EXPECT_OK((Ask<v1::UpdateRequest, v1::UpdateResponse>("Update", text)));
    return shard.sorted_early() > before;
  }

  void ExpectRows(const Floats& want) {
    // Each is a sum of thousands of float32 terms.
    EXPECT_THAT(RowsOf("b"), testing::Pointwise(testing::FloatNear(1e-3), want));
  }

 private:
  int64_t sequences_[3] = {};
};

TEST_F(EarlySortTest, SeveralClientsLookupsAreSortedTogetherFromTheSecondStep) {
  for (int step = 0; step < 4; ++step) {
    const uint64_t early = Fetch(2, 3);  // They come in another order than they are joined in.
    EXPECT_EQ(Step({Fetch(1, 0), Fetch(1, 1), early}), step > 0);
  }
  ExpectRows({-2, -6, 2, -10});
}

TEST_F(EarlySortTest, AnUpdateThatIsNotAsForeseenIsSortedAgain) {
  EXPECT_FALSE(Step({Fetch(1, 0), Fetch(1, 1)}));
  const uint64_t first = Fetch(1, 0);
  EXPECT_FALSE(Step({Fetch(1, 1), first}));
  Fetch(1, 2);
  Fetch(1, 2);
  EXPECT_FALSE(Step({Fetch(1, 3), Fetch(2, 3), Fetch(1, 0)}));
  ExpectRows({-4, -1, 2, -1});
}

TEST_F(EarlySortTest, LookupsThatAreAStepAheadAreSortedToo) {
  std::vector<uint64_t> next = {Fetch(1, 0), Fetch(2, 1)};
  for (int step = 0; step < 4; ++step) {
    EXPECT_EQ(Step(std::exchange(next, {Fetch(1, 0), Fetch(2, 1)})), step > 0);
  }
  ExpectRows({-2, -6, 2, 2});
}

}  // namespace
}  // namespace embedshard::server
