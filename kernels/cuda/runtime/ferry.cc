#include "kernels/cuda/runtime/ferry.h"

#include <array>
#include <utility>

#include "base/status_macros.h"
#include "kernels/cuda/runtime/device_scope.h"
#include "kernels/cuda/runtime/queue.h"
#include "kernels/cuda/runtime/status.h"

namespace embedshard::kernels::cuda {
namespace {

// A stream for each slot, which spares a copy its event.
class StreamFerry final : public Ferry {
 public:
  StreamFerry(int device, std::array<Stream, kSlots> streams)
      : device_(device), streams_(std::move(streams)) {}

  absl::Status Start(int slot, const void* from, void* to, size_t bytes) override {
    const DeviceScope scope(device_);
    busy_[slot] = true;
    return ToStatus(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, streams_[slot].get()),
                    "copying");
  }

  absl::Status Finish(int slot) override {
    if (!std::exchange(busy_[slot], false)) return absl::OkStatus();
    const DeviceScope scope(device_);
    return ToStatus(cudaStreamSynchronize(streams_[slot].get()), "copying");
  }

 private:
  const int device_;
  const std::array<Stream, kSlots> streams_;
  std::array<bool, kSlots> busy_{};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Ferry>> NewFerry(int device) {
  const DeviceScope scope(device);
  std::array<Stream, Ferry::kSlots> streams;
  for (Stream& stream : streams) {
    ES_ASSIGN_OR_RETURN(stream, NewStream());
  }
  return std::make_unique<StreamFerry>(device, std::move(streams));
}

}  // namespace embedshard::kernels::cuda
