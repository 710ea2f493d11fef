// Memory on the calling thread's current GPU.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/buffer.h"

namespace embedshard::kernels::cuda {

absl::StatusOr<Buffer> Allocate(size_t bytes, Memory memory);

// RESOURCE_EXHAUSTED, with the bytes wanted and the bytes free.
absl::Status NoRoomOnDevice(size_t bytes);

// Lets copies and kernels reach host memory, at its own address, until cudaHostUnregister.
absl::Status PinHost(void* data, size_t bytes);

// Copies on a stream of the calling thread's own, and waits.
absl::Status CopyNow(const void* from, void* to, size_t bytes);

// Device memory that is kept from step to step, and counted in `total`.
class Scratch {
 public:
  explicit Scratch(std::atomic<int64_t>& total) : total_(total) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { total_ -= static_cast<int64_t>(buffer_.size()); }

  // Returns at least `bytes`. To grow, it waits for the device and drops what it held.
  absl::StatusOr<std::byte*> Reserve(size_t bytes);

 private:
  std::atomic<int64_t>& total_;
  Buffer buffer_;
};

// Lays arrays out in one allocation, before there is one.
class Layout {
 public:
  template <typename T>
  struct Array {
    T* In(std::byte* base) const { return reinterpret_cast<T*>(base + offset); }
    size_t offset = 0;
  };

  template <typename T>
  Array<T> Add(size_t count) {
    const size_t offset = bytes_;
    bytes_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return {offset};
  }
  size_t bytes() const { return bytes_; }

 private:
  static constexpr size_t kAlignment = 128;  // A cache line.
  size_t bytes_ = 0;
};

}  // namespace embedshard::kernels::cuda
