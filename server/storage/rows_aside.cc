#include "server/storage/rows_aside.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/status_macros.h"

namespace embedshard::server {
namespace {

constexpr int64_t kLargestCrate = int64_t{8} << 20;
// With this many to a budget, a crate never waits while less than half of the budget is in use.
constexpr int64_t kCratesInABudget = 4;
// A GPU's take up the first steps after a cut, in which every row is unread.
constexpr int64_t kCratesOnGpu = 64;
constexpr int64_t kCratesOnCpu = 2;
// Fresh host pages are what takes the time.
constexpr int kUnloaders = 6;

}  // namespace

absl::Status Download(wire::Pools& pools, const void* from, void* to, int64_t bytes) {
  constexpr int64_t kStep = int64_t{1} << 20;
  if (pools.backend().is_host()) return pools.backend().CopyNow(from, to, bytes);
  ES_ASSIGN_OR_RETURN(const kernels::Loan pinned, pools.pinned().Borrow(kStep));
  for (int64_t at = 0; at < bytes; at += kStep) {
    const int64_t size = std::min(kStep, bytes - at);
    ES_RETURN_IF_ERROR(
        pools.backend().CopyNow(static_cast<const char*>(from) + at, pinned->data(), size));
    std::memcpy(static_cast<char*>(to) + at, pinned->data(), size);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<RowsAside>> RowsAside::Open(wire::Pools& pools, int64_t budget,
                                                           int64_t table_bytes) {
  const int64_t crate_bytes =
      std::min({kLargestCrate, budget / kCratesInABudget, table_bytes + kLeastBudget}) / 256 * 256;
  kernels::Backend& backend = pools.backend();
  int64_t count =
      std::min(backend.is_host() ? kCratesOnCpu : kCratesOnGpu, table_bytes / crate_bytes + 2);
  for (;; count /= 4) {
    absl::StatusOr<kernels::Buffer> crates =
        backend.Allocate(count * crate_bytes, kernels::Memory::kDevice);
    if (absl::IsResourceExhausted(crates.status()) && count >= 4) continue;
    ES_RETURN_IF_ERROR(crates.status());
    return std::shared_ptr<RowsAside>(
        new RowsAside(pools, budget, crate_bytes, *std::move(crates)));
  }
}

RowsAside::RowsAside(wire::Pools& pools, int64_t budget, int64_t crate_bytes,
                     kernels::Buffer crates)
    : pools_(pools),
      budget_(budget),
      crate_bytes_(crate_bytes),
      crates_(std::move(crates)),
      unloaders_(kUnloaders) {
  for (size_t at = 0; at < crates_.size(); at += crate_bytes) free_.push_back(crates_.data() + at);
}

void RowsAside::AwaitCrate() {
  MutexLock lock(mutex_);
  while (!ended_ && free_.empty()) changed_.wait(lock);
}

absl::StatusOr<RowsAside::Crate> RowsAside::Borrow() {
  MutexLock lock(mutex_);
  while (!ended_ && free_.empty()) changed_.wait(lock);
  if (ended_) return absl::AbortedError("the snapshot has ended");
  Crate crate{free_.back(), crate_bytes_};
  free_.pop_back();
  return crate;
}

void RowsAside::Send(Crate crate) {
  const MutexLock lock(mutex_);
  ++sent_;
  unloaders_.Post([this, crate = std::move(crate)]() mutable {
    if (const absl::Status status = Unload(crate); !status.ok()) End(status);
    const MutexLock done(mutex_);
    for (Piece& piece : crate.pieces) {
      if (piece.memory) waiting_[piece.table].emplace_back(arrivals_, std::move(piece));
    }
    ++arrivals_;
    --sent_;
    free_.push_back(crate.data);
    changed_.notify_all();
  });
}

void RowsAside::Credit(int64_t bytes) {
  const MutexLock lock(mutex_);
  host_bytes_ -= bytes;
  changed_.notify_all();
}

absl::StatusOr<std::shared_ptr<const kernels::Buffer>> RowsAside::Allocate(int64_t bytes) {
  MutexLock lock(mutex_);
  while (!ended_ && host_bytes_ + bytes > budget_) changed_.wait(lock);
  if (ended_) return nullptr;
  host_bytes_ += bytes;
  changed_.notify_all();
  lock.unlock();
  ES_ASSIGN_OR_RETURN(kernels::Buffer buffer, kernels::AllocateOnHost(bytes));
  return std::shared_ptr<const kernels::Buffer>(new kernels::Buffer(std::move(buffer)),
                                                [this, bytes](const kernels::Buffer* spent) {
                                                  delete spent;
                                                  Credit(bytes);
                                                });
}

absl::Status RowsAside::Unload(Crate& crate) {
  ES_ASSIGN_OR_RETURN(const std::shared_ptr<const kernels::Buffer> memory, Allocate(crate.used));
  if (memory == nullptr) return absl::OkStatus();
  ES_RETURN_IF_ERROR(Download(pools_, crate.data, memory->data(), crate.used));
  for (Piece& piece : crate.pieces) piece.memory = memory;
  return absl::OkStatus();
}

std::vector<RowsAside::Piece> RowsAside::Take(When when,
                                              absl::FunctionRef<int64_t(size_t table)> most) {
  MutexLock lock(mutex_);
  while (ended_ || waiting_.empty() || (when != When::kAlways && host_bytes_ <= budget_ / 2)) {
    if (ended_ || when == When::kIfCrowded || (when == When::kAlways && sent_ == 0)) return {};
    changed_.wait(lock);
  }
  // Taking the oldest frees whole crates.
  const auto oldest = std::ranges::min_element(
      waiting_, {}, [](const auto& entry) { return entry.second.front().first; });
  auto& [table, queue] = *oldest;
  std::vector<Piece> pieces;
  for (int64_t room = most(table);
       !queue.empty() && (pieces.empty() || queue.front().second.rows <= room); queue.pop_front()) {
    room -= pieces.emplace_back(std::move(queue.front().second)).rows;
  }
  if (queue.empty()) waiting_.erase(oldest);
  return pieces;
}

void RowsAside::End(const absl::Status& status) {
  const MutexLock lock(mutex_);
  ended_ = true;
  failure_.Update(status);
  changed_.notify_all();
}

bool RowsAside::ended() const {
  const MutexLock lock(mutex_);
  return ended_;
}

absl::Status RowsAside::failure() const {
  const MutexLock lock(mutex_);
  return failure_;
}

}  // namespace embedshard::server
