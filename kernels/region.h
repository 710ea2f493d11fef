#pragma once

#include <cstddef>

#include "absl/status/status.h"

namespace embedshard::kernels {

// Memory that grows without needing room for two copies of itself. It is aligned to at least 64
// bytes. No queued work may use it while it grows or is destroyed.
class Region {
 public:
  virtual ~Region() = default;

  // Makes size() at least `bytes`. The contents stay but may move, and the rest is not initialized.
  // RESOURCE_EXHAUSTED names the bytes wanted and the bytes free, and loses nothing.
  virtual absl::Status Grow(size_t bytes) = 0;

  template <typename T = std::byte>
  T* data() const {
    return static_cast<T*>(data_);
  }
  size_t size() const { return size_; }

 protected:
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace embedshard::kernels
