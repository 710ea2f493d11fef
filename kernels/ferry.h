#pragma once

#include <cstddef>

#include "absl/status/status.h"

namespace embedshard::kernels {

// Copies between a device and pinned memory beside the device's queue, and beside its caller, who
// can fill one piece while another is on its way. One thread at a time may call it.
class Ferry {
 public:
  static constexpr int kSlots = 2;

  virtual ~Ferry() = default;

  // The memory is as for Backend::CopyNow.
  virtual absl::Status Start(int slot, const void* from, void* to, size_t bytes) = 0;
  // Waits for the slot's latest copy, if that has not been waited for.
  virtual absl::Status Finish(int slot) = 0;
};

}  // namespace embedshard::kernels
