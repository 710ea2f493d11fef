// Everything that can change what a shard's clients see, each as a value.
//
// A change holds no callback and reads no clock: a timeout arrives as its result. Ops hold ids and
// values, and tables that their keys and instances name. What an op has cached, such as its sorted
// batch, may be left out of a copy.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "embedshard/v1/resize.pb.h"
#include "server/engine/op.h"
#include "server/writers/writer_registry.h"

namespace embedshard::server {
namespace change {

struct CreateTable {
  // Of a table whose rows are about to be loaded.
  struct Restored {
    bool changed = false;
    int64_t keys = 0;  // To make room for, over all of its partitions here.
  };

  Namespace space;
  TableDefinition definition;
  uint64_t instance = 0;
  int64_t step = 0;
  std::optional<Restored> restored;
  std::optional<TableLayout> layout;  // None means the fixed one.
};

struct DropTable {
  Namespace space;
  std::string name;
  uint64_t instance = 0;  // 0 matches any.
  bool only_if_unchanged = false;
};

// These two belong to no writer.
struct UpdateRows {
  UpdateOp op;
};
struct WriteRows {
  RowsOp op;
};

// Gives a keyed table that is being loaded the distinct ids of the op's one feature.
struct PutKeys {
  Op op;
  bool candidates = false;           // They wait for admission.
  const uint32_t* stamps = nullptr;  // This and the next lie in the op's memory.
  const uint32_t* uses = nullptr;
};

// Takes those that it has out of one that is arriving.
struct DropKeys {
  Op op;
  bool candidates = false;
};

struct OpenRank {
  WriterDefinition definition;
  int rank = 0;
  uint64_t nonce = 0;
  uint64_t epoch = 0;
};

struct AddPart {
  WriterRegistry::Address address;
  Part part;
};

// Applies, stages, skips or refuses an update whose parts have all been added.
struct DecideUpdate {
  WriterRegistry::GroupName group;
};

struct CloseRank {
  uint64_t writer = 0;
  int rank = 0;
  bool leave = false;
  bool settled = false;
};

// These two decide what dead clients have left held. shard.proto's HealRequest says how.
struct EndHolders {
  std::vector<HeldUpdate> updates;
};
struct SettleHolds {
  std::vector<HeldUpdate> updates;
};

struct ExpireWriter {
  WriterRegistry::Lapse lapse;
};

struct SetPause {
  std::optional<Pause> pause;  // None lifts it.
  Namespace scope;
};

// Turns away every part, now and later, because the shard is stopping.
struct DrainWriters {};

// Has the parts that wait sent again, so that the writers' saved state is all of it.
struct TurnAwayParts {};

// Forgets all tables and writers, and takes another shard's names.
struct BeginCopy {
  uint64_t fleet = 0;
  std::vector<uint64_t> runs;
  Standings standings;
  v1::Membership membership;
};

// Follows that, once the tables have their keys.
struct LoadWriters {
  WriterRegistry::Saved writers;
};

// A run's first change. It names the empty tables, which each process would name differently.
struct StartRun {
  Namespace space;
  uint64_t epoch = 0;
};

struct JoinFleet {
  uint64_t fleet = 0;
};

// The namespace has lost updates, and serves nothing until it is restored.
struct MarkLost {
  Namespace space;
  std::string message;
};

// Forgets the namespace's writers. It counts as lost, with this message, until a restore succeeds.
struct BeginRestore {
  Namespace space;
  std::string message;
};

struct EndRestore {
  Namespace space;
  std::optional<uint64_t> epoch;  // None if the restore has failed.
};

// Goes on from a clean stop, once its tables have been loaded.
struct ResumeRun {
  Standings standings;
  std::vector<uint64_t> runs;
  WriterRegistry::Saved writers;
};

// For a shard that has no tables, and learns that the fleet has been resized.
struct SetMembership {
  v1::Membership membership;
};

// These are resize.proto's. The last may follow either of the others.
struct BeginResize {
  v1::ResizePlan plan;
};
struct PrepareResize {
  v1::Inheritance inheritance;  // With no ledger.
};
struct EndResize {
  bool commit = false;
};

}  // namespace change

using Change =
    std::variant<change::CreateTable, change::DropTable, change::UpdateRows, change::WriteRows,
                 change::PutKeys, change::OpenRank, change::AddPart, change::DecideUpdate,
                 change::CloseRank, change::ExpireWriter, change::SetPause, change::DrainWriters,
                 change::StartRun, change::JoinFleet, change::MarkLost, change::BeginRestore,
                 change::EndRestore, change::ResumeRun, change::EndHolders, change::SettleHolds,
                 change::TurnAwayParts, change::BeginCopy, change::LoadWriters, change::DropKeys,
                 change::SetMembership, change::BeginResize, change::PrepareResize,
                 change::EndResize>;

}  // namespace embedshard::server
