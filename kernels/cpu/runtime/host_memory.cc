#include "kernels/cpu/runtime/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/cpu/runtime/host_limits.h"

namespace embedshard::kernels::cpu {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kSmallestPage = 4096;
constexpr size_t kHugePage = size_t{2} << 20;
// Left for what is not checked: small buffers, stacks and page tables.
constexpr int64_t kHeadroom = int64_t{32} << 20;
// Other processes allocate too, so the free memory is read again after this many bytes.
constexpr size_t kCommitStep = size_t{64} << 20;

absl::Status Refusal(size_t bytes) {
  return absl::ResourceExhaustedError(absl::StrFormat(
      "cpu: wanted %d bytes of host memory, and %d bytes are free", bytes, AllocatableBytes()));
}

bool Fits(size_t bytes) { return bytes <= static_cast<size_t>(AllocatableBytes()); }

// Touches every page. Gives up as soon as the rest no longer fits.
bool Commit(volatile char* data, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kSmallestPage) {
    if (at > 0 && at % kCommitStep == 0 && !Fits(bytes - at)) return false;
    data[at] = 0;
  }
  return true;
}

absl::StatusOr<Buffer> AllocateLarge(size_t bytes) {
  if (!Fits(bytes)) return Refusal(bytes);
  const size_t mapped = bytes + kHugePage;  // Room to start on a huge page.
  void* const base =
      mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return Refusal(bytes);
  char* const data = static_cast<char*>(base) + (-reinterpret_cast<uintptr_t>(base) % kHugePage);
  // Random rows miss the TLB far less in huge pages. This is only advice, so it may fail.
  madvise(data, bytes, MADV_HUGEPAGE);
  if (!Commit(data, bytes)) {
    munmap(base, mapped);
    return Refusal(bytes);
  }
  return Buffer(data, bytes, [base, mapped](void* /*data*/) { munmap(base, mapped); });
}

}  // namespace

int64_t AllocatableBytes() { return std::max<int64_t>(ReadHostMemory().free_bytes - kHeadroom, 0); }

absl::StatusOr<Buffer> AllocateHost(size_t bytes) {
  if (bytes == 0) return Buffer();
  if (bytes >= kHugePage) return AllocateLarge(bytes);
  void* data = nullptr;
  if (posix_memalign(&data, kCacheLine, bytes) != 0) return Refusal(bytes);
  return Buffer(data, bytes, [](void* owned) { std::free(owned); });
}

HostRegion::~HostRegion() {
  if (mapped_ > 0) munmap(data_, mapped_);
}

absl::Status HostRegion::Grow(size_t bytes) {
  if (bytes <= size_) return absl::OkStatus();
  const size_t more = bytes - size_;
  if (more >= kHugePage && !Fits(more)) return Refusal(more);
  // Linux starts a mapping of whole huge pages on one.
  const size_t page = bytes >= kHugePage ? kHugePage : kSmallestPage;
  const size_t wanted = (bytes + page - 1) / page * page;
  if (wanted > mapped_) {
    void* const moved = mapped_ > 0 ? mremap(data_, mapped_, wanted, MREMAP_MAYMOVE)
                                    : mmap(nullptr, wanted, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (moved == MAP_FAILED) return Refusal(more);
    data_ = moved;
    mapped_ = wanted;
    if (page == kHugePage) madvise(data_, mapped_, MADV_HUGEPAGE);
  }
  if (!Commit(data<char>() + size_, more)) return Refusal(more);
  size_ = bytes;
  return absl::OkStatus();
}

absl::Status Scratch::Reserve(size_t bytes) {
  if (bytes <= buffer_.size()) return absl::OkStatus();
  // The extra eighth spares batches of slowly rising size an allocation each.
  ES_ASSIGN_OR_RETURN(Buffer grown, AllocateHost(bytes + bytes / 8));
  total_ += static_cast<int64_t>(grown.size() - buffer_.size());
  buffer_ = std::move(grown);
  return absl::OkStatus();
}

}  // namespace embedshard::kernels::cpu
