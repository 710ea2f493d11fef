// What the tables of a checkpoint, or of a shard's own state, become on this shard.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/v1/checkpoint.pb.h"
#include "server/engine/shard.h"

namespace embedshard::server {

// Takes out of the manifest the tables that the request does not want. NOT_FOUND if it lacks one.
absl::Status KeepNamedTables(const v1::VerifyRequest& request, v1::Manifest& manifest);

// Each gives one table, with no memory yet, for each of the manifest's, which has passed
// CheckManifest. Every shard makes the same plan of one request.
absl::StatusOr<std::vector<SharedTable>> PlanTables(const v1::Manifest& manifest,
                                                    const v1::VerifyRequest& request,
                                                    const Shard& shard);
absl::StatusOr<std::vector<SharedTable>> TablesAsSaved(const v1::Manifest& manifest,
                                                       const Shard& shard);

// Of their layouts.
uint64_t DigestOf(const std::vector<SharedTable>& tables);

}  // namespace embedshard::server
