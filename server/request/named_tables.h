// Finds the partitions that a request's TableRefs and features name.
#pragma once

#include <cstdint>
#include <memory>
#include <type_traits>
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

// Gives every TableRef in a client's request its namespace.
template <typename Message>
void PutInNamespace(const Namespace& space, Message& message) {
  const auto put_all = [&](auto& list) {
    for (auto& item : list) PutInNamespace(space, item);
  };
  if constexpr (std::is_same_v<Message, v1::TableRef>) {
    if (message.space() != space) message.set_space(space);
  } else if constexpr (std::is_same_v<Message, v1::PartRequest>) {
    if (message.has_update()) put_all(*message.mutable_update()->mutable_tables());
    if (message.has_write()) PutInNamespace(space, *message.mutable_write());
    put_all(*message.mutable_more_writes());
  } else if constexpr (std::is_same_v<Message, v1::LookupRequest>) {
    put_all(*message.mutable_tables());
    if (message.packed().has_definition())
      put_all(*message.mutable_packed()->mutable_definition()->mutable_tables());
  } else if constexpr (std::is_same_v<Message, v1::UpdateRequest> ||
                       std::is_same_v<Message, v1::OpenWriterRequest>) {
    put_all(*message.mutable_tables());
  } else if constexpr (requires { message.mutable_table(); }) {
    PutInNamespace(space, *message.mutable_table());
  }
}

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
