// A busy shard changes its rows faster than they could be sent again. So the new copy applies the
// live log from the cut on, to rows that are still wrong. Chunks of current rows follow in the same
// order, and overwrite them. That works because a row's next value depends on no other row.
#include "server/replication/fill.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/status_macros.h"
#include "server/request/op_codec.h"
#include "server/storage/listing.h"
#include "server/storage/table_cut.h"
#include "wire/table_codec.h"

namespace embedshard::server {
namespace {

using Table = std::shared_ptr<TablePartition>;

// A step's entries wait behind a chunk, and each chunk waits for the device and for a round trip.
constexpr int64_t kChunkBytes = int64_t{32} << 20;
constexpr int64_t kMostIdsInAChunk = 1 << 18;
constexpr int64_t kComparedBytes = int64_t{1} << 20;

int64_t RowsIn(int64_t bytes, const TablePartition& table) {
  return std::clamp<int64_t>(bytes / BytesPerRow(table.definition()), 1, kMostIdsInAChunk);
}

// Some of a table's ids, in memory that the device can reach.
struct Chunk {
  Op op;  // Its one feature has their rows.
  IndexView slots;
  const uint32_t* stamps = nullptr;
  const uint32_t* uses = nullptr;
  int64_t next = 0;
};

absl::StatusOr<Chunk> List(const Table& table, Listed listed, int64_t cursor, int64_t limit,
                           Shard& shard) {
  Listing listing;
  Timing timing;
  ES_RETURN_IF_ERROR(shard.Hold({&table, 1}, timing, [&](wire::Work& work) -> absl::Status {
    ES_ASSIGN_OR_RETURN(listing,
                        ListIds(*table, RosterOf(*table, listed), cursor, limit, work.backend()));
    return absl::OkStatus();
  }));
  const int64_t count = std::ssize(listing.ids);
  int64_t* rows = nullptr;
  int64_t* slots = nullptr;
  uint32_t* stamps = nullptr;
  uint32_t* uses = nullptr;
  kernels::Carving carving;
  carving.Add(rows, count);
  carving.Add(slots, count);
  carving.Add(stamps, count);
  carving.Add(uses, count);
  ES_ASSIGN_OR_RETURN(const kernels::Loan memory, carving.Borrow(shard.pools().pinned()));
  std::ranges::copy(table->keyed() ? listing.ids : listing.slots, rows);
  std::ranges::copy(listing.slots, slots);
  std::ranges::copy(listing.stamps, stamps);
  std::ranges::copy(listing.uses, uses);
  return Chunk{{.tables = {table}, .features = {{.ids = {rows, count}}}, .memory = {memory}},
               {slots, count},
               stamps,
               uses,
               listing.next};
}

// The entry that writes a chunk's rows as they are now. It brings none into a cache.
absl::StatusOr<Entry> EntryOfRows(const Chunk& chunk, Shard& shard) {
  TablePartition& table = *chunk.op.tables[0];
  const IndexView rows = chunk.op.features[0].ids;
  Entry entry;
  entry.message.mutable_write_rows()->set_only_existing(true);
  v1::WriteRowsRequest& request = *entry.message.mutable_write_rows()->mutable_request();
  *request.mutable_table() = RefOf(table);
  wire::PayloadLayout layout;
  layout.AddIndices(rows, *request.mutable_ids());
  Gathering gathering{&table, chunk.slots};
  for (const RowField field : FieldsOf(table.definition())) {
    const FieldShape shape = *ShapeOf(field, table.definition());
    gathering.fields.push_back({nullptr, shape.dtype, rows.size(), shape.width});
    v1::RowValues& values = *request.add_fields();
    values.set_field(wire::Encode(field));
    layout.AddMatrix(gathering.fields.back(), *values.mutable_values());
  }
  ES_ASSIGN_OR_RETURN(entry.payload, shard.pools().NewPayload(layout.size()));
  for (int i = 0; i < request.fields_size(); ++i) {
    gathering.fields[i].data = entry.payload.data() + request.fields(i).values().offset();
  }
  Timing timing;
  ES_RETURN_IF_ERROR(shard.Hold(chunk.op.tables, timing, [&](wire::Work& work) {
    ES_RETURN_IF_ERROR(work.backend().Copy(rows.data(), entry.payload.data(), rows.bytes()));
    return GatherRows({&gathering, 1}, work);
  }));
  return entry;
}

change::CreateTable CreationOf(const HeldTable& table) {
  change::CreateTable::Restored restored{table.changed()};
  for (const Table& partition : table.partitions) restored.keys += partition->counters().rows;
  TablePartition& first = *table.first();
  return {first.space(),         first.definition(), first.instance(),
          first.counters().step, restored,           table.layout};
}

class Filler {
 public:
  Filler(uint64_t incarnation, ChangeLog& log, ShardState& state)
      : incarnation_(incarnation), log_(log), state_(state), shard_(state.shard()) {}

  // Sends all but the rows. Returns the tables that there were.
  absl::StatusOr<std::vector<Table>> Cut(int64_t term, ChangeLog::Target target) const {
    const ChangeLog::Turn turn(log_);
    const auto make = [&](Change change) { return state_.Replay(std::move(change)); };
    ES_RETURN_IF_ERROR(turn.Record(change::TurnAwayParts{}, make).status());
    ES_ASSIGN_OR_RETURN(Entry begin,
                        Encode(change::BeginCopy{shard_.fleet(), shard_.runs(), shard_.standings(),
                                                 shard_.membership()},
                               shard_));
    ES_ASSIGN_OR_RETURN(const int64_t last, turn.AddFollower(term, std::move(target)));
    begin.message.set_number(last);
    ES_RETURN_IF_ERROR(turn.SendTo(incarnation_, std::move(begin)));
    const Transition& transition = state_.transition();
    std::vector<Table> tables;
    for (const SharedTable& table : shard_.HeldTables()) {
      if (transition.joining()) break;
      ES_RETURN_IF_ERROR(Send(turn, CreationOf(*table)));
      tables.insert(tables.end(), table->partitions.begin(), table->partitions.end());
    }
    if (const auto plan = transition.plan())
      ES_RETURN_IF_ERROR(Send(turn, change::BeginResize{*plan}));
    for (const SharedTable& table : shard_.HeldTables(/*next=*/true)) {
      std::ranges::copy_if(table->partitions, std::back_inserter(tables), [](const Table& own) {
        return own->arriving() && own->succession() == nullptr;
      });
    }
    for (const Table& table : tables) ES_RETURN_IF_ERROR(SendKeys(turn, table));
    ES_RETURN_IF_ERROR(Send(turn, change::LoadWriters{state_.writers().Save()}));
    for (const auto& [scope, pause] : state_.writers().pauses()) {
      ES_RETURN_IF_ERROR(Send(turn, change::SetPause{pause, scope}));
    }
    if (transition.prepared())
      ES_RETURN_IF_ERROR(Send(turn, change::PrepareResize{InheritanceOf(shard_)}));
    return tables;
  }

  // An id that has a row throughout keeps its slot, and so is listed. The log brings the others.
  absl::Status SendRows(Table table, std::atomic<int64_t>& bytes) const {
    int64_t cursor = 0;
    do {
      ES_RETURN_IF_ERROR(log_.AwaitOwn(incarnation_, kChunkBytes * 3 / 2));
      const ChangeLog::Turn turn(log_);
      if (!shard_.Keeps(*table)) table = HeirOf(*table);
      if (table == nullptr) break;
      ES_ASSIGN_OR_RETURN(const Chunk chunk,
                          List(table, Listed::kRows, cursor, RowsIn(kChunkBytes, *table), shard_));
      if (chunk.slots.empty()) break;
      ES_ASSIGN_OR_RETURN(Entry entry, EntryOfRows(chunk, shard_));
      bytes += entry.payload.size;
      ES_RETURN_IF_ERROR(turn.SendTo(incarnation_, std::move(entry)));
      cursor = chunk.next;
    } while (cursor != 0);
    return absl::OkStatus();
  }

 private:
  // What has its slots since an alter, or null.
  Table HeirOf(const TablePartition& old) const {
    const SharedTable now =
        shard_.FindHeld(old.name(), old.instance(), old.space()).value_or(nullptr);
    if (now == nullptr || now->layout.partitions() != old.placement().partitions) return nullptr;
    const int place = now->PlaceOf(old.partition());
    return place >= 0 ? now->partitions[place] : nullptr;
  }

  absl::Status Send(const ChangeLog::Turn& turn, const Change& change) const {
    ES_ASSIGN_OR_RETURN(Entry entry, Encode(change, shard_));
    return turn.SendTo(incarnation_, std::move(entry));
  }

  absl::Status SendKeys(const ChangeLog::Turn& turn, const Table& table) const {
    if (!table->keyed()) return absl::OkStatus();
    for (const Listed listed : {Listed::kRows, Listed::kCandidates}) {
      int64_t cursor = 0;
      do {
        ES_ASSIGN_OR_RETURN(const Chunk chunk,
                            List(table, listed, cursor, kMostIdsInAChunk, shard_));
        if (chunk.slots.empty()) break;
        ES_RETURN_IF_ERROR(Send(turn, change::PutKeys{chunk.op, listed == Listed::kCandidates,
                                                      chunk.stamps, chunk.uses}));
        cursor = chunk.next;
      } while (cursor != 0);
    }
    return absl::OkStatus();
  }

  const uint64_t incarnation_;
  ChangeLog& log_;
  ShardState& state_;
  Shard& shard_;
};

}  // namespace

absl::Status Fill(int64_t term, ChangeLog::Target target, ChangeLog& log, ShardState& state,
                  std::atomic<int64_t>& bytes) {
  const uint64_t incarnation = target.incarnation;
  const Filler filler(incarnation, log, state);
  ES_ASSIGN_OR_RETURN(const std::vector<Table> tables, filler.Cut(term, std::move(target)));
  for (const Table& table : tables) ES_RETURN_IF_ERROR(filler.SendRows(table, bytes));
  return log.AwaitOwn(incarnation, 0);
}

absl::Status Comparer::Next() {
  std::map<int, ChangeLog::Progress> followers = log_.followers();
  std::erase_if(followers, [](const auto& entry) {
    return !entry.second.required || entry.second.own_weight > 0;
  });
  if (followers.empty()) return absl::OkStatus();
  const ChangeLog::Turn turn(log_);
  const std::vector<Table> tables = shard_.Tables();
  // While a restore or a resize is filling them, rows hold whatever their memory did.
  if (tables.empty() || tables[0]->arriving()) return absl::OkStatus();
  if (cursors_.size() > 2 * tables.size()) cursors_.clear();  // Many have been dropped.
  const Table& table = tables[turn_++ % tables.size()];
  if (!shard_.CheckCurrent(0, table->space()).ok()) return absl::OkStatus();
  int64_t& cursor = cursors_[{table->space(), table->instance(), table->partition()}];
  ES_ASSIGN_OR_RETURN(const Chunk chunk,
                      List(table, Listed::kRows, cursor, RowsIn(kComparedBytes, *table), shard_));
  cursor = chunk.next;

  Entry entry;
  v1::LogEntry::Compare& compare = *entry.message.mutable_compare();
  *compare.mutable_table() = RefOf(*table);
  ES_ASSIGN_OR_RETURN(const uint64_t digest, DigestOf(table, chunk.op.features[0].ids, shard_));
  compare.set_digest(digest);
  OpEncoder arrays;
  arrays.Add(chunk.op.features[0].ids, *compare.mutable_ids());
  ES_ASSIGN_OR_RETURN(entry.payload, arrays.Gather(shard_));
  for (const auto& [replica, progress] : followers)
    turn.SendTo(progress.incarnation, entry).IgnoreError();
  return absl::OkStatus();
}

}  // namespace embedshard::server
