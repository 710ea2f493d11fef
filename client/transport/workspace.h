#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "kernels/backend.h"
#include "kernels/plan_pool.h"
#include "wire/work.h"

namespace embedshard::client {

// One device on which a client checks, divides, pools and sums. Any thread may call it.
class Workspace {
 public:
  // `gpu` is kHost for the CPU.
  static absl::StatusOr<std::unique_ptr<Workspace>> Open(int gpu,
                                                         std::unique_ptr<kernels::Backend> backend);

  ~Workspace() { backend_->Wait().IgnoreError(); }

  int gpu() const { return gpu_; }
  wire::Pools& pools() { return pools_; }

  // Callers take turns. The work follows what is queued on the caller's `stream`, if it has one,
  // and is done when this returns.
  absl::Status Run(std::optional<uintptr_t> stream,
                   absl::FunctionRef<absl::Status(wire::Work&)> use);

  // The same, but the work may go on after this has returned. `use` must make the work Hold all the
  // memory that it needs, and make the caller's stream wait for what the caller will read.
  absl::Status Begin(uintptr_t stream, absl::FunctionRef<absl::Status(wire::Work&)> use);
  // Waits for any such work, and so frees its memory.
  absl::Status Settle();

  // These are for use within Run and Begin.
  std::shared_ptr<kernels::Plan> BorrowPlan() { return plans_.Borrow(*backend_); }
  // True if the last update was of exactly one lookup, as the next is then likely to be.
  bool updates_match_lookups() const { return updates_match_lookups_; }
  void set_updates_match_lookups(bool match) { updates_match_lookups_ = match; }
  // A copy that sets all of `to` to zero.
  kernels::RowCopy Zeroing(const MatrixView& to) const {
    return {.from = {zeros_.data(), DType::kFloat32, to.rows, to.cols, /*row_stride=*/0}, .to = to};
  }

 private:
  Workspace(int gpu, std::unique_ptr<kernels::Backend> backend)
      : gpu_(gpu), backend_(std::move(backend)), pools_(*backend_) {}

  const int gpu_;
  const std::unique_ptr<kernels::Backend> backend_;
  wire::Pools pools_;
  kernels::Buffer zeros_;
  Mutex mutex_;  // Held within Run.
  kernels::PlanPool plans_;
  bool updates_match_lookups_ = false;
  std::vector<kernels::Loan> running_ ABSL_GUARDED_BY(mutex_);  // What Begin has left in use.
};

}  // namespace embedshard::client
