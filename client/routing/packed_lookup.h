#pragma once

#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "client/routing/checked_batch.h"
#include "client/routing/pending_lookup.h"

namespace embedshard::client {

// Begins one lookup of these batches, each with one output. There is at least one. With `save`, an
// update will follow.
absl::StatusOr<std::unique_ptr<PendingLookup>> BeginPackedLookup(
    Connection& connection, std::span<const std::shared_ptr<const CheckedBatch>> batches,
    std::span<const DType> dtypes, bool save);

// A block that stands for `bytes` of the caller's memory on the workspace's device, and frees
// nothing.
kernels::Loan CallersMemory(const void* data, int64_t bytes, Workspace& workspace);

}  // namespace embedshard::client
