#include "wire/tensor_codec.h"

#include <algorithm>
#include <bit>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "wire/limits.h"

namespace embedshard::wire {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

static_assert(std::endian::native == std::endian::little, "values are viewed where they lie");

absl::Status WrongType(v1::DataType dtype, const char* what, const char* want) {
  const std::string name = v1::DataType_IsValid(dtype) ? v1::DataType_Name(dtype)
                                                       : absl::StrCat(static_cast<int>(dtype));
  return absl::InvalidArgumentError(absl::StrFormat("%s has type %s, want %s", what, name, want));
}

void FindTensors(Message& message, std::vector<v1::Tensor*>& tensors) {
  if (message.GetDescriptor() == v1::Tensor::descriptor()) {
    tensors.push_back(static_cast<v1::Tensor*>(&message));
    return;
  }
  const auto& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->type() != FieldDescriptor::TYPE_MESSAGE || field->is_map()) continue;
    if (!field->is_repeated()) {
      FindTensors(*reflection.MutableMessage(&message, field), tensors);
      continue;
    }
    for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
      FindTensors(*reflection.MutableRepeatedMessage(&message, field, i), tensors);
    }
  }
}

}  // namespace

v1::DataType Encode(DType dtype) {
  if (dtype == DType::kFloat32) return v1::FLOAT32;
  return dtype == DType::kFloat16 ? v1::FLOAT16 : v1::BFLOAT16;
}

absl::StatusOr<DType> DecodeDType(v1::DataType dtype, const char* what) {
  if (dtype == v1::FLOAT32 || dtype == v1::DATA_TYPE_UNSPECIFIED) return DType::kFloat32;
  if (dtype == v1::FLOAT16) return DType::kFloat16;
  if (dtype == v1::BFLOAT16) return DType::kBFloat16;
  return WrongType(dtype, what, "FLOAT32, FLOAT16 or BFLOAT16");
}

int64_t PayloadLayout::Add(v1::DataType dtype, int64_t bytes, v1::Tensor& tensor) {
  tensor.set_dtype(dtype);
  tensor.set_offset(size_);
  tensor.set_size(bytes);
  return std::exchange(size_, size_ + Aligned(bytes));
}

absl::StatusOr<const std::byte*> PayloadReader::Locate(const v1::Tensor& tensor, const char* what) {
  const int64_t offset = tensor.offset();
  const int64_t size = tensor.size();
  if (!tensor.data().empty()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s has `data`, want an offset and a size in a call with an envelope", what));
  }
  if (size == 0) return nullptr;
  if (offset < 0 || size < 0 || offset % kTensorAlignment != 0 || size > payload_.size - offset) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s has %d bytes from offset %d, want a multiple of %d, within the payload's %d bytes",
        what, size, offset, kTensorAlignment, payload_.size));
  }
  ranges_.emplace_back(offset, offset + size);
  return payload_.data() + offset;
}

absl::StatusOr<IndexView> PayloadReader::Indices(const v1::Tensor& tensor, const char* what) {
  ES_ASSIGN_OR_RETURN(const void* const data, Locate(tensor, what));
  if (tensor.dtype() == v1::DATA_TYPE_UNSPECIFIED && data == nullptr) return IndexView();
  if (tensor.dtype() != v1::INT32 && tensor.dtype() != v1::INT64) {
    return WrongType(tensor.dtype(), what, "INT32 or INT64");
  }
  const int width = tensor.dtype() == v1::INT32 ? 4 : 8;
  if (tensor.size() % width != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d bytes, want a multiple of %d", what, tensor.size(), width));
  }
  return width == 4 ? IndexView(static_cast<const int32_t*>(data), tensor.size() / width)
                    : IndexView(static_cast<const int64_t*>(data), tensor.size() / width);
}

absl::StatusOr<ConstMatrixView> PayloadReader::Matrix(const v1::Tensor& tensor, int64_t rows,
                                                      int64_t cols, const char* what) {
  ES_ASSIGN_OR_RETURN(const void* const data, Locate(tensor, what));
  if (tensor.dtype() == v1::DATA_TYPE_UNSPECIFIED && data != nullptr) {
    return WrongType(tensor.dtype(), what, "FLOAT32, FLOAT16 or BFLOAT16");
  }
  ES_ASSIGN_OR_RETURN(const DType dtype, DecodeDType(tensor.dtype(), what));
  const ConstMatrixView matrix{data, dtype, rows, cols};
  if (tensor.size() != matrix.bytes()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d bytes, want %d (%d x %d values of %d bytes)", what,
                        tensor.size(), matrix.bytes(), rows, cols, SizeOf(dtype)));
  }
  return matrix;
}

absl::Status PayloadReader::CheckDisjoint() {
  std::ranges::sort(ranges_);
  const auto overlap = std::ranges::adjacent_find(
      ranges_, [](const auto& first, const auto& next) { return next.first < first.second; });
  if (overlap == ranges_.end()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("the tensors at offsets %d and %d overlap",
                                                    overlap[0].first, overlap[1].first));
}

absl::StatusOr<Payload> Pack(Message& message, Pools& pools) {
  std::vector<v1::Tensor*> tensors;
  FindTensors(message, tensors);
  PayloadLayout layout;
  for (v1::Tensor* tensor : tensors) {
    if (tensor->size() != 0) {
      return absl::InvalidArgumentError("a tensor has a size, but the call has no envelope");
    }
    layout.Add(tensor->dtype(), std::ssize(tensor->data()), *tensor);
  }
  ES_ASSIGN_OR_RETURN(Payload payload, pools.NewPayload(layout.size()));
  for (v1::Tensor* tensor : tensors) {
    const std::string data = std::move(*tensor->mutable_data());
    tensor->clear_data();
    for (int64_t at = 0; at < std::ssize(data); at += kMaxStripeBytes) {
      const std::string_view piece = std::string_view(data).substr(at, kMaxStripeBytes);
      ES_RETURN_IF_ERROR(pools.Write(payload, tensor->offset() + at, {&piece, 1}));
    }
  }
  return payload;
}

absl::Status Unpack(const Payload& payload, Pools& pools, Message& message) {
  std::vector<v1::Tensor*> tensors;
  FindTensors(message, tensors);
  for (v1::Tensor* tensor : tensors) {
    tensor->mutable_data()->reserve(tensor->size());
    for (int64_t at = 0; at < tensor->size(); at += kMaxStripeBytes) {
      const int64_t size = std::min(kMaxStripeBytes, tensor->size() - at);
      ES_ASSIGN_OR_RETURN(const HostBytes piece, pools.Read(payload, tensor->offset() + at, size));
      tensor->mutable_data()->append(piece.bytes);
    }
    tensor->clear_offset();
    tensor->clear_size();
  }
  return absl::OkStatus();
}

}  // namespace embedshard::wire
