#include "client/transport/workspace.h"

#include <algorithm>
#include <iterator>
#include <vector>

#include "base/status_macros.h"
#include "client/transport/fork.h"

namespace embedshard::client {

absl::StatusOr<std::unique_ptr<Workspace>> Workspace::Open(
    int gpu, std::unique_ptr<kernels::Backend> backend) {
  std::unique_ptr<Workspace> workspace(new Workspace(gpu, std::move(backend)));
  const std::vector<float> zeros(kMaxDim);
  const size_t bytes = zeros.size() * sizeof(float);
  ES_ASSIGN_OR_RETURN(workspace->zeros_,
                      workspace->backend_->Allocate(bytes, kernels::Memory::kDevice));
  ES_RETURN_IF_ERROR(workspace->backend_->CopyNow(zeros.data(), workspace->zeros_.data(), bytes));
  return workspace;
}

absl::Status Workspace::Run(std::optional<uintptr_t> stream,
                            absl::FunctionRef<absl::Status(wire::Work&)> use) {
  ES_RETURN_IF_ERROR(CheckNotForked());
  const MutexLock lock(mutex_);
  wire::Work work(pools_);
  if (stream) ES_RETURN_IF_ERROR(backend_->Follow(*stream));
  absl::Status status = use(work);
  status.Update(backend_->Wait());
  running_.clear();
  return status;
}

absl::Status Workspace::Begin(uintptr_t stream, absl::FunctionRef<absl::Status(wire::Work&)> use) {
  if (backend_->is_host()) return Run(stream, use);
  ES_RETURN_IF_ERROR(CheckNotForked());
  const MutexLock lock(mutex_);
  wire::Work work(pools_);
  ES_RETURN_IF_ERROR(backend_->Follow(stream));
  ES_RETURN_IF_ERROR(use(work));
  std::ranges::move(work.LeaveRunning(), std::back_inserter(running_));
  return absl::OkStatus();
}

absl::Status Workspace::Settle() {
  return Run(std::nullopt, [](wire::Work& /*work*/) { return absl::OkStatus(); });
}

}  // namespace embedshard::client
