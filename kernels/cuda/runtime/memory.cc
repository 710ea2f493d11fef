#include "kernels/cuda/runtime/memory.h"

#include <cuda_runtime_api.h>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/cuda/runtime/device_scope.h"
#include "kernels/cuda/runtime/status.h"

namespace embedshard::kernels::cuda {
namespace {

absl::Status NoRoomToPin(size_t bytes) {
  return absl::ResourceExhaustedError(
      absl::StrFormat("want %d bytes of pinned host memory, which the host refused", bytes));
}

}  // namespace

absl::Status NoRoomOnDevice(size_t bytes) {
  int device = 0;
  size_t free = 0;
  size_t total = 0;
  ES_RETURN_IF_ERROR(ToStatus(cudaGetDevice(&device), "finding the current GPU"));
  ES_RETURN_IF_ERROR(ToStatus(cudaMemGetInfo(&free, &total), "measuring free memory"));
  return absl::ResourceExhaustedError(
      absl::StrFormat("want %d bytes on cuda:%d, which has %d bytes free", bytes, device, free));
}

absl::Status PinHost(void* data, size_t bytes) {
  if (!ToStatus(cudaHostRegister(data, bytes, cudaHostRegisterDefault), "pinning").ok()) {
    return NoRoomToPin(bytes);
  }
  void* seen_at = nullptr;
  ToStatus(cudaHostGetDevicePointer(&seen_at, data, 0), "pinning").IgnoreError();
  if (seen_at == data) return absl::OkStatus();
  ToStatus(cudaHostUnregister(data), "unpinning").IgnoreError();
  return absl::ResourceExhaustedError("this GPU cannot reach host memory at the host's addresses");
}

absl::Status CopyNow(const void* from, void* to, size_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  ES_RETURN_IF_ERROR(ToStatus(
      cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread), "copying"));
  return ToStatus(cudaStreamSynchronize(cudaStreamPerThread), "copying");
}

absl::StatusOr<Buffer> Allocate(size_t bytes, Memory memory) {
  if (bytes == 0) return Buffer();
  const bool pinned = memory == Memory::kPinned;
  int device = 0;
  ES_RETURN_IF_ERROR(ToStatus(cudaGetDevice(&device), "finding the current GPU"));

  void* data = nullptr;
  absl::Status status =
      ToStatus(pinned ? cudaMallocHost(&data, bytes) : cudaMalloc(&data, bytes), "allocating");
  if (absl::IsResourceExhausted(status)) return pinned ? NoRoomToPin(bytes) : NoRoomOnDevice(bytes);
  ES_RETURN_IF_ERROR(status);

  return Buffer(data, bytes, [pinned, device](void* freed) {
    const DeviceScope scope(device);
    // A failure here is a broken context, which the next wait reports.
    ToStatus(pinned ? cudaFreeHost(freed) : cudaFree(freed), "freeing").IgnoreError();
  });
}

absl::StatusOr<std::byte*> Scratch::Reserve(size_t bytes) {
  if (bytes > buffer_.size()) {
    // cudaFree does not promise to wait for the work that uses the memory.
    if (buffer_.size() > 0)
      ES_RETURN_IF_ERROR(ToStatus(cudaDeviceSynchronize(), "growing scratch"));
    total_ -= static_cast<int64_t>(buffer_.size());
    buffer_ = Buffer();
    // The extra eighth lets batches vary in size without each new record allocating again.
    ES_ASSIGN_OR_RETURN(buffer_, Allocate(bytes + bytes / 8, Memory::kDevice));
    total_ += static_cast<int64_t>(buffer_.size());
  }
  return buffer_.data();
}

}  // namespace embedshard::kernels::cuda
