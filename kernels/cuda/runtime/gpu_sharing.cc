#include "kernels/cuda/runtime/gpu_sharing.h"

#include <cuda_runtime_api.h>

#include <memory>

#include "base/status_macros.h"
#include "kernels/cuda/runtime/device_scope.h"
#include "kernels/cuda/runtime/mapping.h"
#include "kernels/cuda/runtime/memory.h"
#include "kernels/cuda/runtime/status.h"

namespace embedshard::kernels::cuda {

static_assert(kSharedGranule % kMappingGranule == 0);

absl::StatusOr<Buffer> GpuSharing::Offer(size_t bytes, int& descriptor) {
  const DeviceScope scope(device_);
  ES_ASSIGN_OR_RETURN(const auto memory, PhysicalMemory::Create(device_, bytes, true));
  ES_ASSIGN_OR_RETURN(Buffer buffer, PhysicalMemory::Map({&memory, 1}));
  ES_RETURN_IF_ERROR(
      ToStatus(cudaMemsetAsync(buffer.data(), 0, bytes, cudaStreamPerThread), "clearing memory"));
  ES_RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(cudaStreamPerThread), "clearing memory"));
  ES_ASSIGN_OR_RETURN(descriptor, memory->Export());
  return buffer;
}

absl::StatusOr<Buffer> GpuSharing::Accept(size_t bytes, int descriptor) {
  ES_ASSIGN_OR_RETURN(const auto memory, PhysicalMemory::Import(device_, bytes, descriptor));
  return PhysicalMemory::Map({&memory, 1});
}

absl::StatusOr<Buffer> GpuSharing::Pin(Buffer host) {
  const DeviceScope scope(device_);
  ES_RETURN_IF_ERROR(PinHost(host.data(), host.size()));
  const auto owner = std::make_shared<Buffer>(std::move(host));
  return Buffer(owner->data(), owner->size(), [owner, device = device_](void* data) {
    const DeviceScope freeing(device);
    ToStatus(cudaHostUnregister(data), "unpinning").IgnoreError();
    *owner = Buffer();
  });
}

}  // namespace embedshard::kernels::cuda
