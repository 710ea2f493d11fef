// GPU memory that is allocated apart from its addresses, so that it can be mapped a second time:
// after more of it, or in another process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/buffer.h"

namespace embedshard::kernels::cuda {

// Sizes are multiples of this.
inline constexpr size_t kMappingGranule = size_t{2} << 20;

// Freed once it is destroyed and no longer mapped.
class PhysicalMemory {
 public:
  static absl::StatusOr<std::shared_ptr<PhysicalMemory>> Create(int device, size_t bytes,
                                                                bool exportable);
  static absl::StatusOr<std::shared_ptr<PhysicalMemory>> Import(int device, size_t bytes,
                                                                int descriptor);
  PhysicalMemory(int device, size_t bytes, uint64_t handle)
      : device_(device), bytes_(bytes), handle_(handle) {}
  PhysicalMemory(const PhysicalMemory&) = delete;
  PhysicalMemory& operator=(const PhysicalMemory&) = delete;
  ~PhysicalMemory();

  // A file descriptor that the caller must close.
  absl::StatusOr<int> Export() const;

  // Gives the pieces, which are on one GPU, consecutive addresses.
  static absl::StatusOr<Buffer> Map(std::span<const std::shared_ptr<PhysicalMemory>> pieces);

 private:
  int device_;
  size_t bytes_;
  uint64_t handle_;
};

}  // namespace embedshard::kernels::cuda
