#pragma once

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/buffer.h"

namespace embedshard::kernels {

// The size of shared memory is a multiple of this.
inline constexpr size_t kSharedGranule = size_t{2} << 20;

// Lets two processes use one block of a GPU's memory. Any thread may call it. The memory lasts
// until both have dropped their buffers or have ended.
class Sharing {
 public:
  virtual ~Sharing() = default;

  // Names the GPU alike in every process.
  virtual std::string uuid() const = 0;

  // Returns zeros, and a file descriptor for them that the caller must close.
  virtual absl::StatusOr<Buffer> Offer(size_t bytes, int& descriptor) = 0;
  virtual absl::StatusOr<Buffer> Accept(size_t bytes, int descriptor) = 0;

  // Makes copies to and from host memory as fast as those of pinned memory.
  virtual absl::StatusOr<Buffer> Pin(Buffer host) = 0;
};

}  // namespace embedshard::kernels
