// Changes as they travel from a primary to its backups.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "embedshard/v1/replica.pb.h"
#include "server/state/shard_state.h"
#include "wire/payload.h"

namespace embedshard::server {

// It refers to no table, and to no memory but its payload.
struct Entry {
  v1::LogEntry message;
  wire::Payload payload;
};
using SharedEntry = std::shared_ptr<const Entry>;

// The caller keeps other changes away. May wait for the device.
absl::StatusOr<Entry> Encode(const Change& change, Shard& shard);

// Notes in an entry what has come of its change.
void NoteResult(const absl::StatusOr<Applied>& applied, v1::LogEntry& message);

// Validates an entry and makes its change. Fails unless that gives what it gave the primary.
absl::Status Follow(const Entry& entry, ShardState& state);

// Of a table's step, its count of rows, and all fields of the rows given.
absl::StatusOr<uint64_t> DigestOf(const std::shared_ptr<TablePartition>& table, IndexView rows,
                                  Shard& shard);

}  // namespace embedshard::server
