// Converts what describes a table to and from its messages.
#pragma once

#include "absl/status/statusor.h"
#include "embedshard/v1/table.pb.h"
#include "table/definition.h"
#include "table/layout.h"
#include "table/row_field.h"

namespace embedshard::wire {

v1::TableDefinition Encode(const TableDefinition& definition);
// Fills in the defaults. The result has passed CheckDefinition.
absl::StatusOr<TableDefinition> Decode(const v1::TableDefinition& message);

v1::TableLayout Encode(const TableLayout& layout);
// An empty message is the fixed layout. INVALID_ARGUMENT if it names a shard past the count.
absl::StatusOr<TableLayout> Decode(const v1::TableLayout& message,
                                   const TableDefinition& definition, int32_t shard_count);

v1::RowField Encode(RowField field);
absl::StatusOr<RowField> Decode(v1::RowField field);

}  // namespace embedshard::wire
