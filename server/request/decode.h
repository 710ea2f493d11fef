// Turns requests into ops. This is where a shard's input is validated, all of it and only once.
// An op keeps the payload, whose ids it turns into rows, and does not refer to the request.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "embedshard/v1/shard.pb.h"
#include "server/engine/op.h"
#include "server/engine/shard.h"
#include "server/request/tickets.h"
#include "server/request/validator.h"

namespace embedshard::server {

// These two give their outputs shapes and no memory. One whose reply would be over the limit is
// RESOURCE_EXHAUSTED.
absl::StatusOr<LookupOp> Decode(const v1::LookupRequest& request, const wire::Payload& payload,
                                Shard& shard, Timing& timing);
absl::StatusOr<RowsOp> Decode(const v1::ReadRowsRequest& request, const wire::Payload& payload,
                              Shard& shard, Timing& timing);

// Uses up the request's tickets. OUT_OF_RANGE if one is unknown.
absl::StatusOr<UpdateOp> Decode(const v1::UpdateRequest& request, const wire::Payload& payload,
                                Tickets& tickets, Shard& shard, Timing& timing,
                                IdForm form = IdForm::kIds);
absl::StatusOr<RowsOp> Decode(const v1::WriteRowsRequest& request, const wire::Payload& payload,
                              Shard& shard, Timing& timing, IdForm form = IdForm::kIds);

// These are for what another shard has sent. The first gives an op with one feature, of rows.
absl::StatusOr<Op> DecodeRows(const v1::TableRef& table, const v1::Tensor& rows,
                              const wire::Payload& payload, Shard& shard);
// A stamp and a count of uses for each of that op's ids. Its table must be keyed.
absl::StatusOr<std::pair<const uint32_t*, const uint32_t*>> DecodeUsage(
    const Op& op, const v1::Tensor& stamps, const v1::Tensor& uses, const wire::Payload& payload);
absl::Status CheckMembership(const v1::Membership& membership);

// The payload, or a copy of it if a client could still write it.
absl::StatusOr<wire::Payload> Unshared(const wire::Payload& payload, Shard& shard, Timing& timing);

}  // namespace embedshard::server
