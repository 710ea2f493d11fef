#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/buffer.h"
#include "kernels/region.h"

namespace embedshard::kernels::cpu {

// What AllocateHost would grant now.
int64_t AllocatableBytes();

// A large buffer is checked against the free memory and is resident on return, in huge pages where
// the system has them, so that using it cannot get the process killed later. Any thread may call.
absl::StatusOr<Buffer> AllocateHost(size_t bytes);

// Grows by remapping its pages, and is checked and made resident as a large buffer is.
class HostRegion final : public Region {
 public:
  HostRegion() = default;
  HostRegion(const HostRegion&) = delete;
  HostRegion& operator=(const HostRegion&) = delete;
  ~HostRegion() override;

  absl::Status Grow(size_t bytes) override;

 private:
  size_t mapped_ = 0;
};

// Working memory that only grows. Its size is counted in `total`, which must outlive it.
class Scratch {
 public:
  explicit Scratch(std::atomic<int64_t>& total) : total_(total) {}
  ~Scratch() { total_ -= static_cast<int64_t>(buffer_.size()); }

  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Growing loses the contents. A failure keeps them.
  absl::Status Reserve(size_t bytes);

  template <typename T>
  T* data() const {
    return buffer_.data<T>();
  }

 private:
  std::atomic<int64_t>& total_;
  Buffer buffer_;
};

}  // namespace embedshard::kernels::cpu
