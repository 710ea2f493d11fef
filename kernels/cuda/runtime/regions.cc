#include "kernels/cuda/runtime/regions.h"

#include <cuda_runtime_api.h>

#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "kernels/cpu/runtime/host_memory.h"
#include "kernels/cuda/runtime/device_scope.h"
#include "kernels/cuda/runtime/mapping.h"
#include "kernels/cuda/runtime/memory.h"
#include "kernels/cuda/runtime/status.h"

namespace embedshard::kernels::cuda {
namespace {

// While it is small, it is a plain allocation and is copied. A larger one grows by mapping its
// pieces, and one more, at new addresses.
class DeviceRegion final : public Region {
 public:
  explicit DeviceRegion(int device) : device_(device) {}

  absl::Status Grow(size_t bytes) override {
    if (bytes <= size_) return absl::OkStatus();
    const DeviceScope scope(device_);
    std::vector<std::shared_ptr<PhysicalMemory>> pieces = pieces_;
    Buffer grown;
    if (bytes <= kLargestCopied) {
      ES_ASSIGN_OR_RETURN(grown, Allocate(bytes, Memory::kDevice));
    } else {
      const size_t more = bytes - (pieces.empty() ? 0 : size_);
      const size_t rounded = (more + kMappingGranule - 1) / kMappingGranule * kMappingGranule;
      ES_ASSIGN_OR_RETURN(pieces.emplace_back(), PhysicalMemory::Create(device_, rounded, false));
      ES_ASSIGN_OR_RETURN(grown, PhysicalMemory::Map(pieces));
    }
    if (pieces_.empty()) ES_RETURN_IF_ERROR(CopyNow(data_, grown.data(), size_));
    buffer_ = std::move(grown);
    pieces_ = std::move(pieces);
    data_ = buffer_.data();
    size_ = buffer_.size();
    return absl::OkStatus();
  }

 private:
  static constexpr size_t kLargestCopied = size_t{32} << 20;

  const int device_;
  std::vector<std::shared_ptr<PhysicalMemory>> pieces_;
  Buffer buffer_;
};

// Host memory that is pinned anew each time that it grows.
class PinnedRegion final : public Region {
 public:
  explicit PinnedRegion(int device) : device_(device) {}
  ~PinnedRegion() override { Unpin(); }

  absl::Status Grow(size_t bytes) override {
    if (bytes <= size_) return absl::OkStatus();
    Unpin();
    absl::Status status = host_.Grow(bytes);
    data_ = host_.data();
    if (status.ok()) status = Pin(host_.size());
    // Kernels would fault on what is left unpinned.
    if (!status.ok() && size_ > 0 && !Pin(size_).ok()) return absl::InternalError(status.message());
    return status;
  }

 private:
  absl::Status Pin(size_t bytes) {
    const DeviceScope scope(device_);
    ES_RETURN_IF_ERROR(PinHost(data_, bytes));
    pinned_ = true;
    size_ = bytes;
    return absl::OkStatus();
  }

  void Unpin() {
    const DeviceScope scope(device_);
    if (std::exchange(pinned_, false))
      ToStatus(cudaHostUnregister(data_), "unpinning").IgnoreError();
  }

  const int device_;
  cpu::HostRegion host_;
  bool pinned_ = false;
};

}  // namespace

std::unique_ptr<Region> NewRegion(int device, Memory memory) {
  if (memory == Memory::kDevice) return std::make_unique<DeviceRegion>(device);
  return std::make_unique<PinnedRegion>(device);
}

}  // namespace embedshard::kernels::cuda
