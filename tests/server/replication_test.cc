// The parts of replication that real processes cannot be made to show: tests/replicas has the rest.
#include <filesystem>
#include <fstream>
#include <future>
#include <vector>

#include "base/random_name.h"
#include "server/arbiter/arbiter.h"
#include "server/replication/entry.h"
#include "server/replication/inbox.h"
#include "server/replication/record.h"
#include "server/request/op_codec.h"
#include "tests/server/deferred_shard.h"

namespace embedshard::server {
namespace {

using harness::ValueOf;
using Rows = std::vector<int64_t>;

// A shard with one table of four rows, each one number.
struct Copy {
  Copy() {
    const TableDefinition definition{
        .name = "t", .rows = 4, .dim = 1, .init = Initializer::Constant(0)};
    table =
        ValueOf(state.Apply(change::CreateTable{kDefaultNamespace, definition, 1})).table->first();
  }

  // The arguments must outlive the result.
  change::WriteRows Write(const Rows& rows, Floats& values) const {
    return {{{.tables = {table}, .features = {{.ids = IndexView(rows)}}},
             {{RowField::kWeights, {values.data(), DType::kFloat32, std::ssize(values), 1}}}}};
  }

  Entry Comparison(const Rows& rows) {
    Entry entry;
    v1::LogEntry::Compare& compare = *entry.message.mutable_compare();
    *compare.mutable_table() = RefOf(*table);
    compare.set_digest(ValueOf(DigestOf(table, IndexView(rows), shard)));
    OpEncoder arrays;
    arrays.Add(IndexView(rows), *compare.mutable_ids());
    entry.payload = ValueOf(arrays.Gather(shard));
    return entry;
  }

  Shard shard{ShardId(), ValueOf(kernels::OpenBackend("cpu", 1)), Limits(),
              [](const absl::Status& failure) { ADD_FAILURE() << failure; }};
  ShardState state{shard};
  std::shared_ptr<TablePartition> table;
};

TEST(EntryTest, AComparisonFindsOneBitThatDiffers) {
  Copy primary;
  Copy backup;
  const Rows all = {0, 1, 2, 3};
  const Rows one = {2};
  Floats least = {1e-45F};
  EXPECT_OK(Follow(primary.Comparison(all), backup.state));
  ASSERT_OK(primary.state.Apply(primary.Write(one, least)));
  EXPECT_FAILS(Follow(primary.Comparison(all), backup.state), kDataLoss, "not the primary's");
  ASSERT_OK(Follow(ValueOf(Encode(primary.Write(one, least), primary.shard)), backup.state));
  EXPECT_OK(Follow(primary.Comparison(all), backup.state));
}

TEST(EntryTest, ARowOutsideTheTableReachesNoKernel) {
  Copy primary;
  Copy backup;
  Floats values = {1};
  for (const Rows& rows : {Rows{4}, Rows{-1}}) {
    const Entry entry = ValueOf(Encode(primary.Write(rows, values), primary.shard));
    EXPECT_FAILS(Follow(entry, backup.state), kInvalidArgument, "ids[0]");
  }
}

TEST(EntryTest, NoCopyFollowsAPrimaryThatHasPutEvictionOff) {
  Copy primary;
  Copy backup;
  const Rows rows = {0};
  Floats values = {1};
  Entry entry = ValueOf(Encode(primary.Write(rows, values), primary.shard));
  NoteResult(Applied{.eviction_put_off = true}, entry.message);
  EXPECT_FAILS(Follow(entry, backup.state), kResourceExhausted, "the primary had no memory");
}

TEST(InboxTest, ARepeatIsLeftAloneAndAGapIsRefused) {
  Copy primary;
  Copy backup;
  Inbox inbox(backup.state, absl::OkStatus);
  const Rows rows = {0};
  const auto entry = [&](int64_t number, float value) {
    Floats values = {value};
    Entry made = ValueOf(Encode(primary.Write(rows, values), primary.shard));
    made.message.set_number(number);
    return std::make_shared<const Entry>(std::move(made));
  };
  EXPECT_EQ(ValueOf(inbox.Add({entry(1, 1), entry(2, 0)}, 0)), 2);
  EXPECT_EQ(ValueOf(inbox.Add({entry(1, 1)}, 1)), 2);
  EXPECT_FAILS(inbox.Add({entry(4, 4)}, 1), kFailedPrecondition, "want 3");
  const Tail tail = ValueOf(inbox.Finish());
  ASSERT_EQ(tail.entries.size(), 1) << "only the second may be lacking elsewhere";
  EXPECT_EQ(tail.entries[0]->message.number(), 2);
  EXPECT_OK(Follow(primary.Comparison(rows), backup.state));
}

class FolderArbiterTest : public testing::Test {
 protected:
  ~FolderArbiterTest() override { std::filesystem::remove_all(folder_); }

  std::unique_ptr<Arbiter> Open(int replica) {
    return ValueOf(OpenFolderArbiter(folder_, replica));
  }

  static Record Claim(const Record& record, int replica) {
    v1::Copy copy;
    copy.set_replica(replica);
    copy.set_incarnation(NewRandomName());
    return LedBy(record, copy);
  }

  const std::string folder_ = absl::StrCat(testing::TempDir(), "arbiter-", NewRandomName());
};

TEST_F(FolderArbiterTest, CopiesThatRaceAgreeOnEachWinner) {
  constexpr int kVersions = 50;
  const auto race = [&](int replica) {
    const std::unique_ptr<Arbiter> arbiter = Open(replica);
    std::vector<uint64_t> winners;
    for (Record record; record.version() < kVersions;) {
      record = ValueOf(arbiter->Swap(Claim(record, replica)));
      winners.push_back(record.primary().incarnation());
    }
    return winners;
  };
  auto other = std::async(std::launch::async, race, 1);
  const std::vector<uint64_t> winners = race(0);
  EXPECT_EQ(winners, other.get());
  const Record latest = ValueOf(Open(2)->Read());
  EXPECT_EQ(latest.version(), kVersions);
  EXPECT_EQ(latest.primary().incarnation(), winners.back());
}

TEST_F(FolderArbiterTest, ARecordThatHasBeenDeletedOrDamagedIsNotBuiltOn) {
  const std::unique_ptr<Arbiter> arbiter = Open(0);
  EXPECT_EQ(ValueOf(arbiter->Read()).version(), 0);
  const Record first = ValueOf(arbiter->Swap(Claim({}, 0)));
  std::ofstream(folder_ + "/1") << "{}";
  EXPECT_FAILS(arbiter->Swap(Claim(first, 0)), kDataLoss, "/1 is not a record");
  std::filesystem::remove(folder_ + "/1");
  EXPECT_FAILS(arbiter->Swap(Claim(first, 0)), kNotFound, "/1");
  EXPECT_FALSE(std::filesystem::exists(folder_ + "/2"));
}

}  // namespace
}  // namespace embedshard::server
