// Turns ops back into requests, whose ids are rows: see IdForm.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/v1/shard.pb.h"
#include "server/engine/op.h"
#include "server/engine/shard.h"
#include "server/request/named_tables.h"
#include "wire/tensor_codec.h"

namespace embedshard::server {

// Describes arrays in tensors, and then gathers them into one payload. The device can reach them,
// and they must last until then.
class OpEncoder {
 public:
  void Add(const UpdateOp& op, v1::UpdateRequest& request);
  void Add(const RowsOp& op, v1::WriteRowsRequest& request);
  void Add(IndexView indices, v1::Tensor& tensor);

  // Waits for the device, unless there is nothing to gather.
  absl::StatusOr<wire::Payload> Gather(Shard& shard) const;

 private:
  struct Block {
    const void* from;
    int64_t bytes;
    int64_t offset;
  };
  struct Matrix {
    ConstMatrixView from;
    IndexView rows;  // Empty means all.
    int64_t offset;
  };

  void Add(const kernels::Feature& feature, v1::Feature& message);
  void Add(const ConstMatrixView& matrix, IndexView rows, v1::Tensor& tensor);

  wire::PayloadLayout layout_;
  std::vector<Block> blocks_;
  std::vector<Matrix> matrices_;
};

}  // namespace embedshard::server
