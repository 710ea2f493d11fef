#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "kernels/backend.h"
#include "wire/work.h"

namespace embedshard::client {

// One device on which a client checks, divides, pools and sums. Any thread may call it.
class Workspace {
 public:
  // `gpu` is kHost for the CPU.
  static absl::StatusOr<std::unique_ptr<Workspace>> Open(int gpu,
                                                         std::unique_ptr<kernels::Backend> backend);

  int gpu() const { return gpu_; }
  wire::Pools& pools() { return pools_; }

  // Callers take turns. The work follows what is queued on the caller's `stream`, if it has one,
  // and is done when this returns.
  absl::Status Run(std::optional<uintptr_t> stream,
                   absl::FunctionRef<absl::Status(wire::Work&)> use);

  // These are for use within Run.
  kernels::Plan& plan() { return *plan_; }
  // A copy that sets all of `to` to zero.
  kernels::RowCopy Zeroing(const MatrixView& to) const {
    return {.from = {zeros_.data(), DType::kFloat32, to.rows, to.cols, /*row_stride=*/0}, .to = to};
  }

 private:
  Workspace(int gpu, std::unique_ptr<kernels::Backend> backend)
      : gpu_(gpu), backend_(std::move(backend)), pools_(*backend_), plan_(backend_->NewPlan()) {}

  const int gpu_;
  const std::unique_ptr<kernels::Backend> backend_;
  wire::Pools pools_;
  kernels::Buffer zeros_;
  Mutex mutex_;  // Held within Run.
  const std::unique_ptr<kernels::Plan> plan_;
};

}  // namespace embedshard::client
