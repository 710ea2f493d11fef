#include "wire/payload.h"

#include <algorithm>

#include "base/status_macros.h"
#include "wire/uncached_copy.h"

namespace embedshard::wire {
namespace {

// PCIe moves this in about the time that it takes to start a copy.
constexpr int64_t kSmallPayloadBytes = int64_t{64} << 10;

}  // namespace

int64_t TotalBytes(std::span<const std::string_view> pieces) {
  int64_t size = 0;
  for (const std::string_view piece : pieces) size += std::ssize(piece);
  return size;
}

absl::StatusOr<Payload> Pools::NewPayload(int64_t size) {
  Payload payload{.size = size};
  if (size == 0) return payload;
  const bool small = size <= kSmallPayloadBytes && !backend_.is_host();
  ES_ASSIGN_OR_RETURN(payload.block, (small ? pinned_ : device_).Borrow(size));
  return payload;
}

absl::Status Pools::Write(const Payload& payload, int64_t offset,
                          std::span<const std::string_view> pieces) {
  const int64_t size = TotalBytes(pieces);
  if (size == 0) return absl::OkStatus();
  if (payload.block->on_host) {
    char* to = reinterpret_cast<char*>(payload.data() + offset);
    for (const std::string_view piece : pieces) to = std::ranges::copy(piece, to).out;
    return absl::OkStatus();
  }
  ES_ASSIGN_OR_RETURN(const kernels::Loan bounce, pinned_.Borrow(size));
  CopyUncached(pieces, reinterpret_cast<char*>(bounce->data()));
  return backend_.CopyNow(bounce->data(), payload.data() + offset, size);
}

absl::StatusOr<HostBytes> Pools::Read(const Payload& payload, int64_t offset, int64_t size) {
  if (size == 0) return HostBytes();
  kernels::Loan owner = payload.block;
  const std::byte* from = payload.data() + offset;
  if (!owner->on_host) {
    ES_ASSIGN_OR_RETURN(owner, pinned_.Borrow(size));
    ES_RETURN_IF_ERROR(backend_.CopyNow(from, owner->data(), size));
    from = owner->data();
  }
  return HostBytes{{reinterpret_cast<const char*>(from), static_cast<size_t>(size)}, owner};
}

absl::StatusOr<std::shared_ptr<kernels::Ferry>> Pools::BorrowFerry() {
  std::unique_ptr<kernels::Ferry> ferry;
  if (const MutexLock lock(mutex_); !ferries_.empty()) {
    ferry = std::move(ferries_.back());
    ferries_.pop_back();
  }
  if (ferry == nullptr) {
    ES_ASSIGN_OR_RETURN(ferry, backend_.NewFerry());
  }
  return std::shared_ptr<kernels::Ferry>(ferry.release(), [this](kernels::Ferry* back) {
    const MutexLock lock(mutex_);
    ferries_.emplace_back(back);
  });
}

void Pools::Trim(std::chrono::seconds idle) {
  device_.Trim(idle);
  pinned_.Trim(idle);
}

}  // namespace embedshard::wire
