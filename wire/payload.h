// A payload is the one block in which a message's tensors lie. One end's kernels write it, and the
// other's read it where it has landed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "kernels/backend.h"
#include "kernels/block_pool.h"

namespace embedshard::wire {

// Cheap to copy: copies name the same memory.
struct Payload {
  std::byte* data() const { return block ? block->data() : nullptr; }
  uint64_t shared_name() const { return block ? block->shared_name : 0; }
  // True on a shard if its client can still read or write it.
  bool foreign() const { return handed_over || shared_name() != 0; }

  kernels::Loan block;
  int64_t size = 0;
  bool handed_over = false;  // By a client in the shard's process.
  bool checked = false;      // Such a client has made the checks of its values that a shard would.
};

// Bytes in host memory, which are valid while `owner` is held.
struct HostBytes {
  std::string_view bytes;
  kernels::Loan owner;
};

// One device's memory for payloads and other arrays. Any thread may call it, and none of this waits
// for the device's queue. The back end must outlive it.
class Pools {
 public:
  explicit Pools(kernels::Backend& backend)
      : backend_(backend),
        device_(backend, kernels::Memory::kDevice),
        pinned_(backend, kernels::Memory::kPinned) {}

  kernels::Backend& backend() const { return backend_; }
  kernels::BlockPool& device() { return device_; }
  kernels::BlockPool& pinned() { return pinned_; }

  // A small one lies in pinned memory, which kernels reach sooner than a copy could.
  absl::StatusOr<Payload> NewPayload(int64_t size);

  // Stores the pieces one after another. Threads may write different ranges at once.
  absl::Status Write(const Payload& payload, int64_t offset,
                     std::span<const std::string_view> pieces);
  // Copies nothing if the bytes are in host memory already.
  absl::StatusOr<HostBytes> Read(const Payload& payload, int64_t offset, int64_t size);

  // It comes back with its last reference, which must go before the pools do.
  absl::StatusOr<std::shared_ptr<kernels::Ferry>> BorrowFerry();

  void Trim(std::chrono::seconds idle);

 private:
  kernels::Backend& backend_;
  kernels::BlockPool device_;
  kernels::BlockPool pinned_;
  Mutex mutex_;
  std::vector<std::unique_ptr<kernels::Ferry>> ferries_
      ABSL_GUARDED_BY(mutex_);  // Those not in use.
};

int64_t TotalBytes(std::span<const std::string_view> pieces);

}  // namespace embedshard::wire
