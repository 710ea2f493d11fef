// Ids as kernels write them, and as they look for one.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/host_device.h"
#include "kernels/views.h"

namespace embedshard {

// Room for contiguous, aligned int32 or int64 values, or no room at all.
class IndexOutput {
 public:
  IndexOutput() = default;
  IndexOutput(int32_t* data) : data_(data), wide_(false) {}  // NOLINT(*-explicit-constructor)
  IndexOutput(int64_t* data) : data_(data) {}                // NOLINT(*-explicit-constructor)
  IndexOutput(void* data, bool wide) : data_(data), wide_(wide) {}

  EMBEDSHARD_HOST_DEVICE void* data() const { return data_; }
  EMBEDSHARD_HOST_DEVICE bool wide() const { return wide_; }

  EMBEDSHARD_HOST_DEVICE void Set(int64_t i, int64_t value) const {
    if (wide_) {
      static_cast<int64_t*>(data_)[i] = value;
    } else {
      static_cast<int32_t*>(data_)[i] = static_cast<int32_t>(value);
    }
  }

  // Values [begin, begin + size).
  IndexView View(int64_t begin, int64_t size) const {
    return wide_ ? IndexView(static_cast<const int64_t*>(data_) + begin, size)
                 : IndexView(static_cast<const int32_t*>(data_) + begin, size);
  }

 private:
  void* data_ = nullptr;
  bool wide_ = true;
};

// An id or none, in a form that kernels can read.
struct MaybeId {
  static MaybeId Of(std::optional<int64_t> id) { return {id.value_or(0), id.has_value()}; }
  EMBEDSHARD_HOST_DEVICE bool Is(int64_t other) const { return present && id == other; }

  int64_t id = 0;
  bool present = false;
};

}  // namespace embedshard
