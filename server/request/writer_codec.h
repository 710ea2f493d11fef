// Between writers' messages and the types that WriterRegistry works with.
#pragma once

#include "absl/status/statusor.h"
#include "embedshard/v1/shard.pb.h"
#include "server/engine/shard.h"
#include "server/request/tickets.h"
#include "server/request/validator.h"
#include "server/writers/part.h"
#include "server/writers/writer_registry.h"

namespace embedshard::server {

absl::StatusOr<WriterDefinition> Decode(const v1::OpenWriterRequest& request, const Shard& shard);
// As its rank 0 could send it.
void Encode(const WriterDefinition& definition, v1::OpenWriterRequest& message);

// OUT_OF_RANGE if a ticket is unknown.
absl::StatusOr<Part> Decode(const v1::PartRequest& request, const wire::Payload& payload,
                            Tickets& tickets, Shard& shard, Timing& timing,
                            IdForm form = IdForm::kIds);

absl::StatusOr<std::vector<HeldUpdate>> Decode(
    const google::protobuf::RepeatedPtrField<v1::HeldUpdate>& messages);
void Encode(const HeldUpdate& update, v1::HeldUpdate& message);
void Encode(std::span<const Part::Revision> revisions, v1::UpdateRequest& commit);

v1::History Encode(const History& history);
void Encode(const Outcome& outcome, v1::PartResponse& reply);
Outcome Decode(const v1::PartResponse& reply);

}  // namespace embedshard::server
