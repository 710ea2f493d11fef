// Between the writers' saved state and the message in which a stopped shard keeps it.
#pragma once

#include "absl/status/statusor.h"
#include "embedshard/v1/shard_state.pb.h"
#include "server/engine/shard.h"
#include "server/writers/writer_registry.h"

namespace embedshard::server {

// Copies staged updates from the device.
absl::StatusOr<v1::Ledger> Encode(const WriterRegistry::Saved& saved, Shard& shard);
// The shard has the tables that it had.
absl::StatusOr<WriterRegistry::Saved> Decode(const v1::Ledger& ledger, Shard& shard);

}  // namespace embedshard::server
