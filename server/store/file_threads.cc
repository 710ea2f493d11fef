#include "server/store/file_threads.h"

#include <algorithm>
#include <thread>
#include <vector>

#include "base/mutex.h"

namespace embedshard::server {
namespace {

constexpr int64_t kThreads = 4;

}  // namespace

absl::Status InParallel(int64_t files, int64_t buffer_bytes, kernels::Backend& backend,
                        absl::FunctionRef<absl::StatusOr<bool>(std::span<char>)> step,
                        bool pinned) {
  Mutex mutex;
  absl::Status first;
  const auto go_on = [&](const absl::Status& status) {
    const MutexLock lock(mutex);
    first.Update(status);
    return first.ok();
  };
  std::vector<std::jthread> threads;
  for (int64_t i = 0; i < std::min(files, kThreads); ++i) {
    threads.emplace_back([&] {
      const auto buffer = pinned ? backend.Allocate(buffer_bytes, kernels::Memory::kPinned)
                                 : kernels::AllocateOnHost(buffer_bytes);
      absl::StatusOr<bool> more = true;
      if (!buffer.ok()) more = buffer.status();
      while (go_on(more.status()) && *more) more = step({buffer->data<char>(), buffer->size()});
    });
  }
  threads.clear();
  return first;
}

}  // namespace embedshard::server
