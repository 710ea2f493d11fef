// The one place that knows how arrays lie in a payload. Nothing here reads their values, which may
// be on a GPU. `what` names the field in an INVALID_ARGUMENT.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "embedshard/v1/tensor.pb.h"
#include "kernels/views.h"
#include "wire/payload.h"

namespace embedshard::wire {

v1::DataType Encode(DType dtype);
// Unset means float32.
absl::StatusOr<DType> DecodeDType(v1::DataType dtype, const char* what);

// Gives tensors their places in a payload, before there is one. Each returns the offset.
class PayloadLayout {
 public:
  int64_t AddMatrix(const ConstMatrixView& shape, v1::Tensor& tensor) {
    return Add(Encode(shape.dtype), shape.bytes(), tensor);
  }
  int64_t AddIndices(IndexView shape, v1::Tensor& tensor) {
    return Add(shape.wide() ? v1::INT64 : v1::INT32, static_cast<int64_t>(shape.bytes()), tensor);
  }
  int64_t Add(v1::DataType dtype, int64_t bytes, v1::Tensor& tensor);

  int64_t size() const { return size_; }

 private:
  int64_t size_ = 0;
};

// Views the tensors of a message that has been received. An empty one has no address.
class PayloadReader {
 public:
  explicit PayloadReader(const Payload& payload) : payload_(payload) {}

  absl::StatusOr<IndexView> Indices(const v1::Tensor& tensor, const char* what);
  // The tensor must hold exactly rows x cols floating-point values.
  absl::StatusOr<ConstMatrixView> Matrix(const v1::Tensor& tensor, int64_t rows, int64_t cols,
                                         const char* what);

  // INVALID_ARGUMENT if two of the tensors that have been viewed overlap.
  absl::Status CheckDisjoint();

 private:
  absl::StatusOr<const std::byte*> Locate(const v1::Tensor& tensor, const char* what);

  const Payload& payload_;
  std::vector<std::pair<int64_t, int64_t>> ranges_;
};

// For calls without an Envelope. Moves the `data` of all of a message's tensors into one payload,
// and back.
absl::StatusOr<Payload> Pack(google::protobuf::Message& message, Pools& pools);
absl::Status Unpack(const Payload& payload, Pools& pools, google::protobuf::Message& message);

}  // namespace embedshard::wire
