// Finds the partitions that a request's TableRefs and features name.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/v1/shard.pb.h"
#include "server/engine/op.h"
#include "server/engine/shard.h"

namespace embedshard::server {

// A client names the whole table's ids. A primary gives its backups the rows that those became, and
// values to write that it has checked, or has read from its own table. So does a shard that hands
// a partition over.
enum class IdForm : uint8_t { kIds, kRows };

// For a caller that knows only the fixed layout.
absl::Status NeedsUpgrade(const std::string& table);

// FAILED_PRECONDITION unless the caller knows the table's layout.
absl::StatusOr<SharedTable> FindTable(const v1::TableRef& ref, const Shard& shard,
                                      IdForm form = IdForm::kIds);
// For a call that has no features. On a shard that has no partition of the table, it is what
// stands for that.
absl::StatusOr<std::shared_ptr<TablePartition>> FindPartition(const v1::TableRef& ref,
                                                              const Shard& shard,
                                                              IdForm form = IdForm::kIds);
v1::TableRef RefOf(const TablePartition& table);

// The `tables` of a lookup or an update. The op gets all of this shard's partitions of each.
class NamedTables {
 public:
  NamedTables(const Shard& shard, Op& op) : shard_(shard), op_(op) {}

  absl::Status Add(const v1::TableRef& ref);
  // Checks that they are distinct, and returns each feature's index into the op's tables.
  absl::StatusOr<std::vector<int32_t>> Resolve(
      const google::protobuf::RepeatedPtrField<v1::Feature>& features) const;

 private:
  struct Named {
    SharedTable table;
    int32_t first;  // In the op.
    bool knows_layout;
  };

  const Shard& shard_;
  Op& op_;
  std::vector<Named> named_;
};

}  // namespace embedshard::server
