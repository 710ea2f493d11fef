// What lookups and updates have in common on the wire.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/session/session.h"
#include "embedshard/client/fleet.h"
#include "embedshard/v1/shard.pb.h"
#include "wire/tensor_codec.h"

namespace embedshard::client {

// INVALID_ARGUMENT unless there is one matrix for each feature, and a request can hold them.
absl::Status CheckCounts(size_t features, size_t matrices, const char* what);

// Numbers the distinct tables of a request in the order they first appear.
class TableList {
 public:
  // Fails on a table of another Fleet, and on handles to two tables that have had the same name.
  absl::StatusOr<uint32_t> Add(const Context& context, const TableState& table);

  bool Has(const std::string& name) const { return indices_.contains(name); }
  std::span<const TableState* const> tables() const { return tables_; }

 private:
  std::map<std::string, uint32_t> indices_;
  std::vector<const TableState*> tables_;
};

// Gives arrays their places in one shard's payload, and later says how to copy them there.
class PayloadWriter {
 public:
  // Describes the feature in `message`, but for its table.
  void AddFeature(const kernels::Feature& feature, v1::Feature& message,
                  wire::PayloadLayout& layout);
  void AddIndices(IndexView indices, v1::Tensor& tensor, wire::PayloadLayout& layout);

  void AddCopies(std::byte* payload, std::vector<kernels::BlockCopy>& copies) const;

 private:
  struct Array {
    const void* data;
    int64_t offset;
    int64_t bytes;
  };

  std::vector<Array> arrays_;
};

}  // namespace embedshard::client
