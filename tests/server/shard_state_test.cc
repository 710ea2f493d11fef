// A second shard that is given only the first one's changes must end up the same.

#include <algorithm>
#include <numeric>
#include <set>
#include <thread>

#include "absl/strings/str_join.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "server/checkpoint/saved_writers.h"
#include "tests/durability/disk.h"
#include "tests/server/deferred_shard.h"

namespace embedshard::server {
namespace {

using harness::ValueOf;
using testing::ElementsAre;
using Text = const std::string&;

std::unique_ptr<Shard> NewShard() {
  return std::make_unique<Shard>(ShardId(), ValueOf(kernels::OpenBackend("cpu", 1)), Limits(),
                                 [](const absl::Status& failure) { ADD_FAILURE() << failure; });
}

// Does what reading a change from a log would: finds its tables by name, and keeps no cache.
class Follower {
 public:
  void Follow(Change change) {
    std::visit([&](auto& kind) { Rebind(kind); }, change);
    state.Apply(std::move(change)).IgnoreError();
  }

  const std::unique_ptr<Shard> shard = NewShard();
  ShardState state{*shard};

 private:
  void Rebind(std::shared_ptr<TablePartition>& table) {
    table = ValueOf(shard->Find(table->name(), table->instance(), table->space()));
  }
  void RebindOp(Op& op) {
    for (auto& table : op.tables) Rebind(table);
    op.batch = nullptr;
    op.promises.clear();
  }
  void Rebind(WriterDefinition& definition) {
    for (auto& [name, table] : definition.tables) Rebind(table);
  }
  template <typename Value>
  void Rebind(std::map<std::shared_ptr<TablePartition>, Value>& by_table) {
    for (const auto& [table, value] : std::exchange(by_table, {})) {
      by_table[ValueOf(shard->Find(table->name(), 0))] = value;
    }
  }
  void Rebind(change::OpenRank& change) { Rebind(change.definition); }
  void Rebind(change::AddPart& change) {
    RebindOp(change.part.op);
    for (RowsOp& write : change.part.writes) RebindOp(write);
  }
  void Rebind(change::ResumeRun& change) {
    Rebind(change.writers.records);
    Rebind(change.writers.accepted_steps);
    for (auto& [writer, inherited] : change.writers.writers) {
      Rebind(writer.definition);
      for (RankGroup::Saved& group : writer.groups) {
        for (auto& table : group.changed) Rebind(table);
        if (group.staged) RebindOp(*group.staged);
        for (RowsOp& write : group.writes) RebindOp(write);
      }
    }
  }
  template <typename Kind>
  void Rebind(Kind& change) {
    if constexpr (requires { change.op; }) RebindOp(change.op);
  }
};

// All that a client could learn of a shard's tables and standing.
std::vector<std::string> Describe(Shard& shard) {
  const Standing standing = shard.standing();
  std::vector<std::string> lines = {absl::StrCat(shard.fleet(), " ", standing.restored, " ",
                                                 standing.loading, " ", standing.needs_restore)};
  for (const std::shared_ptr<TablePartition>& table : shard.Tables()) {
    std::vector<int64_t> ids(4);
    std::iota(ids.begin(), ids.end(), 0);
    Floats values(4);
    RowsOp op{{.tables = {table}, .features = {{.ids = IndexView(ids)}}},
              {{RowField::kWeights, {values.data(), DType::kFloat32, 4, 1}}}};
    Timing timing;
    EXPECT_OK(shard.Read(op, timing));
    lines.push_back(absl::StrCat(table->name(), " step ", table->counters().step.load(), " rows ",
                                 table->counters().rows.load(), ": ", absl::StrJoin(values, " ")));
  }
  return lines;
}

class ShardStateTest : public testing::Test {
 protected:
  ShardStateTest() { Start(); }
  ~ShardStateTest() override { Stop(); }

  void Stop() {
    if (service_) service_->Drain();
    follower_.reset();  // It borrows the service's memory.
    service_.reset();
    shard_.reset();
  }

  void Start() {
    shard_ = NewShard();
    follower_ = std::make_unique<Follower>();
    registry_ = std::make_unique<prometheus::Registry>();
    const auto follow = [this](const Change& change) {
      kinds_.insert(change.index());
      if (follower_) follower_->Follow(change);
    };
    service_ = ValueOf(Service::Start(
        {.checkpoint_dir = kRoot, .files = &disk_, .on_change = follow}, *shard_, *registry_));
  }

  template <typename Request, typename Reply>
  Reply Ask(Text method, Text text) {
    return ValueOf(BeginCall<Reply>(*service_, method, Parse<Request>(text)).get());
  }

  void Create(Text fields) {
    Ask<v1::CreateTableRequest, v1::TableInfo>(
        "Shard/CreateTable",
        "definition { dim: 1 init { constant: 0 } optimizer { kind: SGD lr: 1 } " + fields + " }");
  }

  void Open(int writer, int ranks) {
    for (int rank = 0; rank < ranks; ++rank) {
      Ask<v1::OpenWriterRequest, v1::OpenWriterResponse>(
          "Shard/OpenWriter",
          absl::StrCat("writer: ", writer, " nonce: 1 rank: ", rank, " world_size: ", ranks,
                       " timeout_ms: 200000 tables { name: 'a' } tables { name: 'k' }"));
    }
  }

  // Has been taken in when this returns, as the device is idle.
  Pending<v1::PartResponse> Send(int writer, int rank, int number, Text fields) {
    while (!shard_->idle()) std::this_thread::yield();
    return BeginCall<v1::PartResponse>(
        *service_, "Shard/SendPart",
        Parse<v1::PartRequest>(absl::StrCat("writer: ", writer, " rank: ", rank,
                                            " number: ", number, " reduction: SUM ", fields)));
  }

  static std::string Gradient(Text table, int64_t id, float value) {
    return absl::StrCat("tables { table { name: '", table, "' } } features { ids ", Int64s({id}),
                        " } gradients ", Float32s({value}));
  }

  // Stops the shard cleanly, and compares the writers' records too.
  void StopAndCompare() {
    service_->Drain();
    ASSERT_OK(service_->SaveState());
    EXPECT_EQ(Describe(*follower_->shard), Describe(*shard_));
    const std::string bytes = ValueOf(disk_.ReadAll("root/shards/0/state"));
    v1::ShardState saved;
    ASSERT_TRUE(saved.ParseFromString(bytes.substr(0, bytes.size() - sizeof(uint64_t))));
    EXPECT_EQ(Timeless(ValueOf(Encode(follower_->state.writers().Save(), *follower_->shard))),
              Timeless(saved.ledger()));
    Stop();
  }

  static std::string Timeless(v1::Ledger ledger) {
    for (v1::Ledger::Writer& writer : *ledger.mutable_writers()) {
      for (v1::Ledger::Group& group : *writer.mutable_groups()) {
        group.clear_idle_ms();
        group.clear_waited_ms();
      }
    }
    return ledger.DebugString();
  }

  void Reset() {
    Ask<v1::PauseRequest, v1::PauseResponse>("Checkpoints/Pause", "lease: 1");
    while (!Ask<v1::VerifyRequest, v1::VerifyResponse>("Checkpoints/Verify", "lease: 1")
                .progress()
                .done())
      continue;
    while (!Ask<v1::LoadRequest, v1::Progress>("Checkpoints/Load", "lease: 1 epoch: 9").done())
      continue;
    Ask<v1::ResumeRequest, v1::ResumeResponse>("Checkpoints/Resume", "lease: 1");
  }

  Disk disk_;
  std::set<size_t> kinds_;
  std::unique_ptr<Shard> shard_;
  std::unique_ptr<Follower> follower_;
  std::unique_ptr<prometheus::Registry> registry_;
  std::unique_ptr<Service> service_;
};

TEST_F(ShardStateTest, AShardThatIsGivenAnothersChangesEndsUpTheSame) {
  Ask<v1::JoinFleetRequest, v1::JoinFleetResponse>("Shard/JoinFleet", "fleet: 7");
  Create("name: 'a' rows: 4");
  Create("name: 'k' keys { capacity: 2 when_full: EVICT_LEAST_RECENT }");
  Create("name: 'gone' rows: 4");
  Ask<v1::DropTableRequest, v1::DropTableResponse>("Shard/DropTable", "table { name: 'gone' }");
  Ask<v1::UpdateRequest, v1::UpdateResponse>("Shard/Update", Gradient("k", 0, 1));
  Ask<v1::WriteRowsRequest, v1::WriteRowsResponse>(
      "Shard/WriteRows", absl::StrCat("table { name: 'a' } ids ", Int32s({3}),
                                      " fields { field: WEIGHTS values ", Float32s({8}), " }"));
  Open(1, 2);
  Send(1, 0, 1, "update { " + Gradient("a", 1, 2) + " }");
  Send(1, 1, 1, "update { " + Gradient("k", 1, 3) + " }");
  Send(1, 0, 2, "kind: STAGE update { " + Gradient("k", 2, 4) + " }");
  Send(1, 1, 2, "kind: STAGE");
  StopAndCompare();

  Start();
  EXPECT_EQ(follower_->shard->epoch(), shard_->epoch());
  Send(1, 0, 3, "kind: COMMIT");
  Send(1, 1, 3, "kind: COMMIT");
  Send(1, 0, 4, "update { " + Gradient("a", 0, 5) + " }");
  Ask<v1::CloseWriterRequest, v1::CloseWriterResponse>("Shard/CloseWriter",
                                                       "writer: 1 rank: 1 leave: true");
  Open(2, 2);
  const auto late = Send(2, 0, 1, "update { " + Gradient("a", 2, 6) + " }");
  service_->Expire(Clock::now() + std::chrono::hours(1));
  EXPECT_TRUE(ValueOf(late.get()).ended());
  Open(3, 1);
  Send(3, 0, 1, "hold: true update { " + Gradient("a", 2, 7) + " }");
  for (const char* action : {"END", "SETTLE"}) {
    Ask<v1::HealRequest, v1::HealResponse>(
        "Shard/Heal",
        absl::StrCat("action: ", action, " updates { writer: 3 number: 2 commit {} }"));
  }
  EXPECT_THAT(Describe(*follower_->shard),
              ElementsAre("7 0 0 ", "a step 3 rows 4: -5 -2 -7 8", "k step 3 rows 2: 0 -3 -4 0"));
  StopAndCompare();

  Start();
  Stop();  // As in a crash.
  Start();
  EXPECT_FAILS(follower_->shard->CheckCurrent(0), kDataLoss, "did not stop cleanly");
  Reset();
  EXPECT_OK(follower_->shard->CheckCurrent(9));
  StopAndCompare();
  const size_t only_in_fills = 3;    // tests/replicas has those.
  const size_t only_in_resizes = 5;  // And tests/resizing these.
  EXPECT_EQ(kinds_.size() + only_in_fills + only_in_resizes, std::variant_size_v<Change>)
      << "a kind of change is not tested here";
}

TEST(ShardKeysTest, EachNamespaceHasItsOwnTablesAndEpoch) {
  const std::unique_ptr<Shard> shard = NewShard();
  ShardState state(*shard);
  const uint64_t epoch = shard->epoch();
  ASSERT_OK(state.Apply(change::CreateTable{"other", {.name = "t", .rows = 2, .dim = 1}, 1}));
  EXPECT_FAILS(shard->Find("t", 0), kNotFound, "no such table");
  ASSERT_OK(
      state.Apply(change::CreateTable{kDefaultNamespace, {.name = "t", .rows = 3, .dim = 1}, 2}));

  ASSERT_OK(state.Apply(change::BeginRestore{"other", "unfinished"}));
  EXPECT_FAILS(shard->CheckCurrent(0, "other"), kUnavailable, "loading");
  ASSERT_OK(state.Apply(change::DropTable{"other", "t"}));
  ASSERT_OK(state.Apply(change::EndRestore{"other", 5}));
  EXPECT_OK(shard->CheckCurrent(5, "other"));
  EXPECT_OK(shard->CheckCurrent(epoch));
  EXPECT_EQ(ValueOf(shard->Find("t", 0))->definition().rows, 3);
}

}  // namespace
}  // namespace embedshard::server
