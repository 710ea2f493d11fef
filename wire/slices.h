// Between messages in pieces and gRPC's buffers, with no copy of a payload.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <string>
#include <string_view>
#include <vector>

#include "wire/frame.h"
#include "wire/payload.h"

namespace embedshard::wire {

// A message that has been received. Copies share its bytes.
class Pieces {
 public:
  explicit Pieces(const grpc::ByteBuffer& buffer) {
    if (buffer.Valid()) (void)buffer.Dump(&slices_);  // Which fails only if it is not valid.
  }

  // Valid for as long as this object is neither moved nor destroyed: a slice may hold its bytes.
  std::vector<std::string_view> views() const {
    std::vector<std::string_view> views;
    views.reserve(slices_.size());
    for (const grpc::Slice& slice : slices_) {
      views.emplace_back(reinterpret_cast<const char*>(slice.begin()), slice.size());
    }
    return views;
  }

 private:
  std::vector<grpc::Slice> slices_;
};

// `message` with a payload field, whose bytes gRPC borrows until it has sent them.
inline grpc::ByteBuffer ToBuffer(std::string message, HostBytes payload = {}) {
  if (!payload.bytes.empty()) AppendPayloadHeader(std::ssize(payload.bytes), message);
  std::vector<grpc::Slice> slices = {grpc::Slice(message)};
  if (!payload.bytes.empty()) {
    slices.emplace_back(
        const_cast<char*>(payload.bytes.data()), payload.bytes.size(),
        [](void* owner) { delete static_cast<kernels::Loan*>(owner); },
        new kernels::Loan(std::move(payload.owner)));
  }
  return {slices.data(), slices.size()};
}

}  // namespace embedshard::wire
