#include "kernels/cuda/runtime/mapping.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/cuda/runtime/device_scope.h"
#include "kernels/cuda/runtime/driver.h"
#include "kernels/cuda/runtime/memory.h"

namespace embedshard::kernels::cuda {
namespace {

// A broken context is for the next wait to report. Any other failure here changes nothing.
absl::Status Checked(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* name = "an unknown error";
  ES_DRIVER(cuGetErrorName)(result, &name);
  return absl::ResourceExhaustedError(absl::StrCat("CUDA failed while ", doing, ": ", name));
}

}  // namespace

absl::StatusOr<std::shared_ptr<PhysicalMemory>> PhysicalMemory::Create(int device, size_t bytes,
                                                                       bool exportable) {
  const DeviceScope scope(device);
  const CUmemAllocationProp properties{
      .type = CU_MEM_ALLOCATION_TYPE_PINNED,
      .requestedHandleTypes =
          exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
      .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
  CUmemGenericAllocationHandle handle = 0;
  const CUresult result = ES_DRIVER(cuMemCreate)(&handle, bytes, &properties, 0);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return NoRoomOnDevice(bytes);
  ES_RETURN_IF_ERROR(Checked(result, "allocating"));
  return std::make_shared<PhysicalMemory>(device, bytes, handle);
}

absl::StatusOr<std::shared_ptr<PhysicalMemory>> PhysicalMemory::Import(int device, size_t bytes,
                                                                       int descriptor) {
  const DeviceScope scope(device);
  CUmemGenericAllocationHandle handle = 0;
  void* const as_pointer = reinterpret_cast<void*>(static_cast<intptr_t>(descriptor));
  ES_RETURN_IF_ERROR(Checked(ES_DRIVER(cuMemImportFromShareableHandle)(
                                 &handle, as_pointer, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
                             "opening shared memory"));
  return std::make_shared<PhysicalMemory>(device, bytes, handle);
}

PhysicalMemory::~PhysicalMemory() {
  const DeviceScope scope(device_);
  ES_DRIVER(cuMemRelease)(handle_);
}

absl::StatusOr<int> PhysicalMemory::Export() const {
  const DeviceScope scope(device_);
  int descriptor = -1;
  ES_RETURN_IF_ERROR(Checked(ES_DRIVER(cuMemExportToShareableHandle)(
                                 &descriptor, handle_, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
                             "sharing memory"));
  return descriptor;
}

absl::StatusOr<Buffer> PhysicalMemory::Map(
    std::span<const std::shared_ptr<PhysicalMemory>> pieces) {
  constexpr const char* kDoing = "mapping memory";
  const int device = pieces[0]->device_;
  const DeviceScope scope(device);
  size_t total = 0;
  for (const auto& piece : pieces) total += piece->bytes_;
  CUdeviceptr base = 0;
  ES_RETURN_IF_ERROR(Checked(ES_DRIVER(cuMemAddressReserve)(&base, total, 0, 0, 0), kDoing));

  const auto mapped = std::make_shared<std::vector<std::shared_ptr<PhysicalMemory>>>();
  Buffer buffer(reinterpret_cast<void*>(base), total, [=](void* /*data*/) {
    const DeviceScope freeing(device);
    CUdeviceptr at = base;
    for (const auto& piece : *mapped) {
      ES_DRIVER(cuMemUnmap)(at, piece->bytes_);
      at += piece->bytes_;
    }
    ES_DRIVER(cuMemAddressFree)(base, total);
  });
  CUdeviceptr at = base;
  for (const auto& piece : pieces) {
    ES_RETURN_IF_ERROR(
        Checked(ES_DRIVER(cuMemMap)(at, piece->bytes_, 0, piece->handle_, 0), kDoing));
    mapped->push_back(piece);
    at += piece->bytes_;
  }
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  ES_RETURN_IF_ERROR(Checked(ES_DRIVER(cuMemSetAccess)(base, total, &access, 1), kDoing));
  return buffer;
}

}  // namespace embedshard::kernels::cuda
