#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include "kernels/sharing.h"

namespace embedshard::kernels::cuda {

// Shares by file descriptor and not by cudaIpcMemHandle_t, whose memory is undefined once the
// process that made it has freed it or has died.
class GpuSharing final : public Sharing {
 public:
  GpuSharing(int device, std::string uuid) : device_(device), uuid_(std::move(uuid)) {}

  std::string uuid() const override { return uuid_; }
  absl::StatusOr<Buffer> Offer(size_t bytes, int& descriptor) override;
  absl::StatusOr<Buffer> Accept(size_t bytes, int descriptor) override;
  absl::StatusOr<Buffer> Pin(Buffer host) override;

 private:
  const int device_;
  const std::string uuid_;
};

}  // namespace embedshard::kernels::cuda
