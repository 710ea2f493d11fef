#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <new>
#include <string>
#include <type_traits>
#include <vector>

#include "base/status_macros.h"
#include "base/stopwatch.h"
#include "kernels/cpu/arrays/arrays.h"
#include "kernels/cpu/lookup/lookup.h"
#include "kernels/cpu/runtime/host_limits.h"
#include "kernels/cpu/runtime/host_memory.h"
#include "kernels/cpu/update/update.h"

namespace embedshard::kernels::cpu {
namespace {

// Runs `kernel` and turns a container's failure to grow into a status. Kernels grow theirs before
// they write to a table or an output.
template <typename Kernel>
absl::Status Guarded(const Kernel& kernel) {
  try {
    if constexpr (std::is_void_v<std::invoke_result_t<Kernel>>) {
      kernel();
      return absl::OkStatus();
    } else {
      return kernel();
    }
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("cpu: out of host memory");
  }
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(int threads, Instructions instructions) : workspace_(threads, instructions) {}

  std::string device() const override { return "cpu"; }
  std::string description() const override { return processor_; }
  bool is_host() const override { return true; }

  absl::StatusOr<MemoryUsage> Usage() const override {
    return MemoryUsage{.total_bytes = ReadHostMemory().total_bytes,
                       .free_bytes = AllocatableBytes(),
                       .scratch_bytes = workspace_.scratch_bytes};
  }

  absl::StatusOr<Buffer> Allocate(size_t bytes, Memory /*memory*/) override {
    return AllocateHost(bytes);
  }

  std::unique_ptr<Region> NewRegion(Memory /*memory*/) override {
    return std::make_unique<HostRegion>();
  }

  absl::Status Copy(const void* from, void* to, size_t bytes) override {
    return CopyNow(from, to, bytes);
  }

  absl::Status CopyNow(const void* from, void* to, size_t bytes) override {
    if (bytes > 0) std::memmove(to, from, bytes);
    return absl::OkStatus();
  }

  absl::Status Screen(std::span<const ConstMatrixView> matrices, std::span<std::byte> alarm,
                      uintptr_t /*stream*/) override {
    const auto finite = [](const ConstMatrixView& matrix) { return CheckFinite(matrix, "").ok(); };
    if (!std::ranges::all_of(matrices, finite)) std::ranges::fill(alarm, std::byte{0xFF});
    return absl::OkStatus();
  }

  absl::Status Follow(uintptr_t /*stream*/) override { return absl::OkStatus(); }
  absl::Status Lead(uintptr_t /*stream*/) override { return absl::OkStatus(); }
  absl::Status Wait() override { return absl::OkStatus(); }

  absl::Status Mark() override {
    return Guarded([&] { marks_.push_back(std::chrono::steady_clock::now()); });
  }

  absl::StatusOr<std::vector<double>> TakeIntervals() override {
    std::vector<double> seconds;
    for (size_t i = 1; i < marks_.size(); ++i) {
      seconds.push_back(Seconds(marks_[i] - marks_[i - 1]));
    }
    marks_.clear();
    return seconds;
  }

  absl::Status InitializeSlots(std::span<const Initialization> lists) override {
    return Guarded([&] { cpu::InitializeSlots(lists, workspace_); });
  }

  absl::StatusOr<std::vector<Verdict>> Check(std::span<const ArrayCheck> checks) override {
    std::vector<Verdict> verdicts;
    ES_RETURN_IF_ERROR(Guarded([&] { verdicts = cpu::Check(checks, workspace_); }));
    return verdicts;
  }

  absl::StatusOr<bool> CheckJagged(const JaggedCheck& check,
                                   std::span<KeySummary> summaries) override {
    bool passed = false;
    ES_RETURN_IF_ERROR(Guarded([&] { passed = cpu::CheckJagged(check, summaries, workspace_); }));
    return passed;
  }

  absl::Status CopyBlocks(std::span<const BlockCopy> copies) override {
    return Guarded([&] { cpu::CopyBlocks(copies, workspace_); });
  }

  absl::Status CopyRows(std::span<const RowCopy> copies) override {
    return Guarded([&] { cpu::CopyRows(copies, workspace_); });
  }

  absl::Status Lookup(const Batch& batch, std::span<const MatrixView> outputs) override {
    return Guarded([&] { cpu::Lookup(batch, outputs, workspace_); });
  }

  std::unique_ptr<Plan> NewPlan() override {
    return std::make_unique<CpuPlan>(workspace_.scratch_bytes);
  }

  absl::Status MakePlan(const Batch& batch, Plan& plan) override {
    return Guarded([&] { return cpu::MakePlan(batch, static_cast<CpuPlan&>(plan), workspace_); });
  }

  absl::Status Apply(const Batch& batch, const Plan& plan,
                     std::span<const ConstMatrixView> gradients,
                     std::span<const TableStep> steps) override {
    const auto& own = static_cast<const CpuPlan&>(plan);
    return Guarded([&] { return cpu::Apply(batch, own, gradients, steps, workspace_); });
  }

  absl::Status SumGradients(const Batch& batch, const Plan& plan,
                            std::span<const ConstMatrixView> gradients,
                            std::span<const MatrixView> sums) override {
    const auto& own = static_cast<const CpuPlan&>(plan);
    return Guarded([&] { return cpu::SumGradients(batch, own, gradients, sums, workspace_); });
  }

  absl::Status IdWeightGradients(const Batch& batch, std::span<const ConstMatrixView> gradients,
                                 std::span<float* const> results) override {
    return Guarded([&] { cpu::IdWeightGradients(batch, gradients, results, workspace_); });
  }

  absl::Status Deduplicate(std::span<const Deduplication> lists) override {
    return Guarded([&] { return cpu::Deduplicate(lists, workspace_); });
  }

  absl::Status Partition(std::span<const Partitioning> lists) override {
    return Guarded([&] { return cpu::Partition(lists, workspace_); });
  }

  absl::Status Run(std::span<const Operation> operations) override {
    return Guarded([&] { cpu::Run(operations, workspace_); });
  }

 private:
  const std::string processor_ = ProcessorName();
  Workspace workspace_;
  std::vector<std::chrono::steady_clock::time_point> marks_;
};

}  // namespace

std::unique_ptr<Backend> OpenCpuBackend(int threads, Instructions instructions) {
  return std::make_unique<CpuBackend>(threads > 0 ? threads : UsableCores(), instructions);
}

}  // namespace embedshard::kernels::cpu
